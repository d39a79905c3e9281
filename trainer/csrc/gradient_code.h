// An exact code for float32 gradients. Dead units and absent words leave many of them zero, and the exponents of
// neighbours are close. Each block of 64 values is stored as:
//
//   kind       1 byte: all zero (and nothing follows), plain (and the values follow as they are), none zero, or mixed
//   present    8 bytes if mixed: a bit for each value that is not zero. Only those values appear below
//   largest    1 byte: the largest exponent
//   drops      4 bits a value: how far its exponent is below the largest, or kEscape
//   fractions  3 bytes a value: its sign and mantissa
//   exponents  1 byte for each escape
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace gradient_code {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

enum Kind : uint8_t { kZeros, kPlain, kFull, kMixed };
constexpr size_t kBlock = 64;
constexpr uint8_t kEscape = 15;
// More than any block takes. Both functions may touch this many bytes past the values' plain size.
constexpr size_t kSlack = 512;

// A copy of a size that the compiler knows is several times faster.
inline void copy_block(void* to, const void* from, size_t length) {
  if (length == kBlock)
    std::memcpy(to, from, 4 * kBlock);
  else
    std::memmove(to, from, 4 * length);
}

// Returns the packed size, or the plain size if packing would not be shorter. `out` is then of no use.
// Unless it is `thorough`, it only leaves out the blocks of zeros, which takes a small part of the time.
inline size_t pack(const char* values, size_t count, bool thorough, uint8_t* out) {
  const size_t plain = 4 * count;
  size_t size = 0;
  for (size_t start = 0; start < count && size < plain; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    uint32_t words[kBlock], zeros = 0;
    if (length < kBlock) std::memset(words, 0, sizeof words);
    copy_block(words, values + 4 * start, length);
    for (uint32_t word : words) zeros += word == 0;
    const Kind kind = zeros == kBlock ? kZeros : !thorough ? kPlain : zeros == 0 ? kFull : kMixed;
    out[size++] = kind;
    if (kind == kZeros) continue;
    if (kind == kPlain) {
      copy_block(out + size, words, length);
      size += 4 * length;
      continue;
    }

    const size_t kept = kBlock - zeros;
    if (kind == kMixed) {
      uint64_t present = 0;
      for (size_t i = 0, next = 0; i < kBlock; ++i) {
        const uint32_t word = words[i];
        words[next] = word;
        next += word != 0;
        present |= uint64_t{word != 0} << i;
      }
      std::memcpy(out + size, &present, 8);
      size += 8;
      std::fill(words + kept, words + kBlock, words[0]);  // loops over a whole block are the ones that vectorise
    }
    uint8_t exponents[kBlock], drops[kBlock], largest = 0, deepest = 0;
    for (size_t i = 0; i < kBlock; ++i) exponents[i] = words[i] >> 23;
    for (uint8_t exponent : exponents) largest = std::max(largest, exponent);
    for (size_t i = 0; i < kBlock; ++i) drops[i] = std::min<uint8_t>(largest - exponents[i], kEscape);
    for (uint8_t drop : drops) deepest = std::max(deepest, drop);
    for (uint32_t& word : words) word = (word & 0x7fffff) | (word >> 31 << 23);

    out[size++] = largest;
    for (size_t i = 0; i < kBlock / 2; ++i) out[size + i] = drops[2 * i] | drops[2 * i + 1] << 4;
    size += (kept + 1) / 2;
    for (size_t i = 0; i < kept; ++i, size += 3) std::memcpy(out + size, &words[i], 4);
    for (size_t i = 0; deepest == kEscape && i < kept; ++i) {
      out[size] = exponents[i];
      size += drops[i] == kEscape;
    }
  }
  return std::min(size, plain);
}

// Returns whether the `size` bytes held exactly `count` values.
inline bool unpack(const uint8_t* in, size_t size, char* values, size_t count) {
  size_t read = 0;
  for (size_t start = 0; start < count; start += kBlock) {
    if (read >= size) return false;
    const size_t length = std::min(kBlock, count - start);
    const uint8_t kind = in[read++];
    if (kind == kZeros) {
      std::memset(values + 4 * start, 0, 4 * length);
      continue;
    }
    if (kind == kPlain) {
      copy_block(values + 4 * start, in + read, length);
      read += 4 * length;
      continue;
    }
    uint64_t present = ~uint64_t{0};
    if (kind == kMixed) {
      std::memcpy(&present, in + read, 8);
      read += 8;
    }
    const size_t kept = __builtin_popcountll(present);
    const uint8_t largest = in[read++];
    uint8_t exponents[kBlock], drops[kBlock], deepest = 0;
    for (size_t i = 0; i < kBlock / 2; ++i) drops[2 * i] = in[read + i] & 15, drops[2 * i + 1] = in[read + i] >> 4;
    for (uint8_t drop : drops) deepest = std::max(deepest, drop);
    for (size_t i = 0; i < kBlock; ++i) exponents[i] = largest - drops[i];
    read += (kept + 1) / 2;

    uint32_t words[kBlock];
    for (size_t i = 0; i < kBlock; ++i) std::memcpy(&words[i], in + read + 3 * i, 4);
    read += 3 * kept;
    for (size_t i = 0; deepest == kEscape && i < kept; ++i)
      if (drops[i] == kEscape) exponents[i] = in[read++];
    for (size_t i = 0; i < kBlock; ++i)
      words[i] = (words[i] & 0x7fffff) | (words[i] >> 23 << 31) | uint32_t{exponents[i]} << 23;

    if (kind == kMixed) {
      uint32_t spread[kBlock] = {};
      for (size_t i = 0; present; present &= present - 1) spread[__builtin_ctzll(present)] = words[i++];
      copy_block(values + 4 * start, spread, length);
    } else {
      copy_block(values + 4 * start, words, length);
    }
  }
  return read == size;
}

}  // namespace gradient_code
