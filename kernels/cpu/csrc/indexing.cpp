#include "indexing.h"

#include <algorithm>
#include <cstring>

namespace halograph {
namespace {

constexpr int64_t parallel_edges = 1 << 16;

// A stable counting sort. for_edges(begin, end, visit) calls visit(edge, bucket, column) along a range of edges.
template <class ForEdges>
void group(int threads, int64_t num_edges, int64_t num_buckets, NewRows out, const ForEdges& for_edges) {
  // Each part needs a counter for every bucket, so a sparse graph gets few parts.
  const int64_t parts =
      std::min({int64_t{threads}, 1 + num_edges / parallel_edges, 1 + num_edges / (2 * num_buckets + 1)});
  std::vector<int64_t> cursors(parts * num_buckets);
  const auto each_part = [&](const auto& visit) {
#pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int64_t part = 0; part < parts; ++part) {
      int64_t* const own = cursors.data() + part * num_buckets;
      for_edges(num_edges * part / parts, num_edges * (part + 1) / parts,
                [&](int64_t edge, int64_t bucket, int64_t column) { visit(own[bucket], edge, column); });
    }
  };
  each_part([](int64_t& count, int64_t, int64_t) { ++count; });
  int64_t total = 0;
  for (int64_t bucket = 0; bucket < num_buckets; ++bucket) {
    out.offsets[bucket] = total;
    for (int64_t part = 0; part < parts; ++part) {
      int64_t& cursor = cursors[part * num_buckets + bucket];
      const int64_t count = cursor;
      cursor = total;
      total += count;
    }
  }
  out.offsets[num_buckets] = total;
  each_part([out](int64_t& cursor, int64_t edge, int64_t column) {
    const int64_t slot = cursor++;
    out.columns[slot] = static_cast<int32_t>(column);
    if (out.slots) out.slots[slot] = edge;
  });
}

}  // namespace

Schedule::Schedule(Rows rows, int64_t num_columns) {
  constexpr int64_t row_cost = 4;  // in edges: starting a row and writing its result
  const int64_t* offsets = rows.offsets;
  int64_t first = 0, pieces = 0;
  const auto close_light_rows = [&](int64_t end) {
    if (first < end) tasks_.push_back({first, end, offsets[first], offsets[end], -1});
    first = end;
  };
  for (int64_t row = 0; row < rows.count; ++row) {
    const int64_t begin = offsets[row], end = offsets[row + 1];
    if (end - begin > piece_edges) {
      close_light_rows(row);
      hubs_.push_back({row, pieces, (end - begin + piece_edges - 1) / piece_edges});
      for (int64_t slot = begin; slot < end; slot += piece_edges) {
        tasks_.push_back({row, row + 1, slot, std::min(slot + piece_edges, end), pieces++});
      }
      first = row + 1;
    } else if (end - offsets[first] + row_cost * (row + 1 - first) >= piece_edges) {
      close_light_rows(row + 1);
    }
  }
  close_light_rows(rows.count);
  pattern_ = {offsets,      rows.columns, rows.count, num_columns, offsets[rows.count], tasks_.data(),
              hubs_.data(), static_cast<int64_t>(tasks_.size()), static_cast<int64_t>(hubs_.size()), pieces};
}

void compress(int threads, const int64_t* rows, const int64_t* columns, int64_t num_edges, int64_t num_rows,
              NewRows out) {
  group(threads, num_edges, num_rows, out, [=](int64_t begin, int64_t end, const auto& visit) {
    for (int64_t edge = begin; edge < end; ++edge) visit(edge, rows[edge], columns[edge]);
  });
}

void transpose(int threads, Rows rows, int64_t num_columns, NewRows out) {
  group(threads, rows.offsets[rows.count], num_columns, out, [rows](int64_t begin, int64_t end, const auto& visit) {
    int64_t row = std::upper_bound(rows.offsets, rows.offsets + rows.count + 1, begin) - rows.offsets - 1;
    for (int64_t slot = begin; slot < end; ++row) {
      for (const int64_t stop = std::min(end, rows.offsets[row + 1]); slot < stop; ++slot) {
        visit(slot, rows.columns[slot], row);
      }
    }
  });
}

bool same_bytes(int threads, const char* left, const char* right, int64_t bytes) {
  constexpr int64_t chunk = 1 << 18;
  bool same = true;
#pragma omp parallel for schedule(static) reduction(&& : same) num_threads(threads) if (bytes > 2 * chunk)
  for (int64_t at = 0; at < bytes; at += chunk) {
    same = same && std::memcmp(left + at, right + at, std::min(chunk, bytes - at)) == 0;
  }
  return same;
}

bool is_pattern(Rows rows, int64_t num_edges, int64_t num_columns) {
  int wrong = rows.offsets[0] != 0 || rows.offsets[rows.count] != num_edges;
  for (int64_t row = 0; row < rows.count; ++row) wrong |= rows.offsets[row + 1] < rows.offsets[row];
  const auto limit = static_cast<uint32_t>(std::clamp<int64_t>(num_columns, 0, INT32_MAX));
  for (int64_t slot = 0; slot < num_edges; ++slot) wrong |= static_cast<uint32_t>(rows.columns[slot]) >= limit;
  return !wrong;
}

void mask_words(const uint64_t* keys, int64_t count, uint64_t seed, uint32_t* first, uint32_t* second) {
  for (int64_t at = 0; at < count; ++at) {
    uint64_t x = (keys[at] ^ seed) + 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    x ^= x >> 31;
    first[at] = static_cast<uint32_t>(x);
    second[at] = static_cast<uint32_t>(x >> 32);
  }
}

int64_t count_loops(Rows rows) {
  int64_t loops = 0;
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto own = static_cast<int32_t>(row);
    loops += std::count(rows.columns + rows.offsets[row], rows.columns + rows.offsets[row + 1], own);
  }
  return loops;
}

void replace_loops(Rows rows, int64_t added, NewRows out) {
  int64_t size = 0;
  const auto append = [&](int32_t column, int64_t slot) {
    out.columns[size] = column;
    if (out.slots) out.slots[size] = slot;
    ++size;
  };
  for (int64_t row = 0; row < rows.count; ++row) {
    out.offsets[row] = size;
    for (int64_t slot = rows.offsets[row], end = rows.offsets[row + 1]; slot < end; ++slot) {
      if (rows.columns[slot] != row) append(rows.columns[slot], slot);
    }
    if (row < added) append(static_cast<int32_t>(row), rows.offsets[rows.count] + row);
  }
  out.offsets[rows.count] = size;
}

bool rows_are_sorted(Rows rows, const int64_t* keys) {
  const auto before = [keys](int32_t a, int32_t b) { return keys[a] < keys[b]; };
  for (int64_t row = 0; row < rows.count; ++row) {
    if (!std::is_sorted(rows.columns + rows.offsets[row], rows.columns + rows.offsets[row + 1], before)) return false;
  }
  return true;
}

void sort_rows(int threads, Rows rows, const int64_t* keys, int32_t* out) {
  const auto before = [keys](int32_t a, int32_t b) { return keys[a] < keys[b]; };
#pragma omp parallel for schedule(dynamic, 256) num_threads(threads) if (rows.offsets[rows.count] > parallel_edges)
  for (int64_t row = 0; row < rows.count; ++row) {
    const int64_t begin = rows.offsets[row], end = rows.offsets[row + 1];
    std::copy(rows.columns + begin, rows.columns + end, out + begin);
    std::stable_sort(out + begin, out + end, before);
  }
}

}  // namespace halograph
