"""A small shop as related tables on disk, with a job for any task."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from support.pair_jobs import merged

START = np.datetime64("2024-01-01", "us")
LABEL_DAYS = (40, 55, 70, 85, 100)  # at which a timed node task has an example for each user
GROUPS = 3


def day(number):
    """So many days into the shop's life, which lasts 100."""
    return START + np.asarray(number) * np.timedelta64(1, "D")


def write_shop(folder, *, task="node_classification", timed=False, seed=0, users=60, orders=400, **sections):
    """Write NAME.parquet for each table below, and return the job file. `sections` are merged into the job.

    users     `user_id` (`u0`...), `age`, `taste` (3 wide), `joined_at`; untimed node tasks: `label`, `split`
    items     `item_id` (0...), `price`, `looks` (5 wide)
    orders    `order_id` (0..., as the items'), `user_id` and `item_id` (both with nulls), `amount`, `ordered_at`
    reviews   `review_id`, `order_id`, `stars`: takes its time from its order
    follows   `src`, `dst` (users), `at`
    rated     `user_id`, `item_id`, `effort`, `channel`, `at`; edge tasks: `label`. Edges and links learn this type
    tagged    `item_id`, `tag`: the type `tag` has no table
    labels    timed node tasks: `user_id`, `time`, `label`, at each of `LABEL_DAYS`

    Only a `timed` shop has the columns of times, which are whole days, so that many are equal. Users and items fall
    into three groups. Users mostly order, rate and follow within theirs, and a node's label is its group.
    """
    draw, items = np.random.default_rng(seed), users // 2
    user_ids = pa.array([f"u{number}" for number in range(users)])
    joined = draw.integers(30, size=users)

    def by_users(count, others):
        """Some users, for each one of `others` that is mostly of its group, and a day after it joined."""
        who = draw.integers(users, size=count)
        near = draw.integers(others // GROUPS, size=count) * GROUPS + who % GROUPS
        whom = np.where(draw.random(count) < 0.9, near, draw.integers(others, size=count))
        return who, whom, day(draw.integers(joined[who] + 1, 100))

    def noisy_groups(count, width, noise):
        return list((np.eye(width)[np.arange(count) % GROUPS] + noise * draw.normal(size=(count, width))).astype("f4"))

    tables = {
        "users": {"user_id": user_ids, "age": draw.normal(size=users), "taste": noisy_groups(users, 3, 1.0)},
        "items": {"item_id": np.arange(items), "price": draw.random(items), "looks": noisy_groups(items, 5, 0.2)},
        "tagged": {"item_id": np.arange(items), "tag": [f"t{number % (2 * GROUPS)}" for number in range(items)]},
    }
    tables["users"]["joined_at"] = day(joined)
    who, what, when = by_users(orders, items)
    tables["orders"] = {
        "order_id": np.arange(orders),
        "user_id": user_ids.take(pa.array(who, mask=np.arange(orders) % 19 == 7)),
        "item_id": pa.array(what, mask=np.arange(orders) % 23 == 5),
        "amount": who % GROUPS + 0.3 * draw.normal(size=orders),
        "ordered_at": when,
    }
    reviewed = draw.integers(orders, size=orders // 4)
    stars = draw.integers(1, 6, len(reviewed))
    tables["reviews"] = {"review_id": np.arange(len(reviewed)), "order_id": reviewed, "stars": stars}
    who, whom, when = by_users(3 * users, users)
    tables["follows"] = {"src": user_ids.take(who), "dst": user_ids.take(whom), "at": when}
    who, what, when = by_users(6 * users, items)
    effort, channel = draw.normal(size=len(who)), draw.choice(["app", "web"], len(who))
    tables["rated"] = {"user_id": user_ids.take(who), "item_id": what, "effort": effort, "channel": channel, "at": when}

    target = {"type": "user" if task.startswith("node") else "rated"}
    if task.startswith("edge"):
        liking = what % GROUPS - 1 + effort
        values = 3 + liking if task == "edge_regression" else np.where(liking > 0, "good", "bad")
        tables["rated"]["label"] = pa.array(values, mask=np.arange(len(who)) % 17 == 0)
    elif task.startswith("node"):
        who = np.tile(np.arange(users), len(LABEL_DAYS) if timed else 1)
        values = 10.0 * (who % GROUPS) if task == "node_regression" else np.array(["ant", "bee", "cat"])[who % GROUPS]
        label = pa.array(values, mask=who % 17 == 0)
        if timed:
            tables["labels"] = {"user_id": user_ids.take(who), "time": day(LABEL_DAYS).repeat(users), "label": label}
            target |= {"path": "labels.parquet", "id": "user_id"}
        else:
            split = draw.choice(["train", "val", "test"], users, p=[0.6, 0.2, 0.2])
            tables["users"] |= {"label": label, "split": split}

    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        kept = {key: values for key, values in columns.items() if timed or key not in ("at", "joined_at", "ordered_at")}
        pq.write_table(pa.table(kept), folder / f"{name}.parquet")
    job = {"name": "shop", "task": task, "data": _data(timed), "target": target}
    job |= {"model": {"hidden": 8}, "train": {"epochs": 10, "batch_size": 64}}
    (folder / "job.yaml").write_text(yaml.safe_dump(merged(job, sections)))
    return folder / "job.yaml"


def _data(timed):
    def table(name, time=None, **keys):
        return {"path": f"{name}.parquet", **keys} | ({"time": time} if timed and time else {})

    of_ratings = {"src": "user_id", "dst": "item_id", "features": ["effort", "channel"]}
    return {
        "node_types": {
            "user": table("users", "joined_at", id="user_id"),
            "item": table("items", id="item_id"),
            "order": table("orders", "ordered_at", id="order_id", references={"user_id": "user", "item_id": "item"}),
            "review": table("reviews", id="review_id", references={"order_id": "order"}),
        },
        "edge_types": {
            "follows": table("follows", "at", src_type="user", dst_type="user"),
            "rated": table("rated", "at", src_type="user", dst_type="item", **of_ratings),
            "tagged": table("tagged", src_type="item", dst_type="tag", src="item_id", dst="tag"),
        },
    }


def read_table(job_file, name):
    return pq.read_table(job_file.with_name(f"{name}.parquet"))


def write_table(job_file, name, table):
    """`table` is an Arrow table or a dict of columns."""
    pq.write_table(pa.table(table), job_file.with_name(f"{name}.parquet"))


def change_table(job_file, name, **columns):
    """Replace or add columns, or with None remove them."""
    table = read_table(job_file, name)
    changed = {key: table[key] for key in table.column_names} | columns
    write_table(job_file, name, {key: values for key, values in changed.items() if values is not None})


def add_rows(job_file, name, **columns):
    """The columns that are not given are null in the new rows."""
    table = read_table(job_file, name)
    rows = pa.table({key: pa.array(values).cast(table.schema.field(key).type) for key, values in columns.items()})
    write_table(job_file, name, pa.concat_tables([table, rows], promote_options="default"))


def keep_rows(job_file, name, rows):
    """`rows` is a mask, or the places of the rows in their new order."""
    table, rows = read_table(job_file, name), np.asarray(rows)
    write_table(job_file, name, table.filter(rows) if rows.dtype == bool else table.take(rows))
