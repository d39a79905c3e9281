# Related tables in time: whether a user churns within 30 days of a date, from the orders before that date.
# Copy this beside your tables. churn.csv has user_id, time and churned, with a row for each user at each of several dates.
name: shop-churn
data:
  node_types:
    user: {path: users.csv, id: user_id, time: signed_up}
    item: {path: items.csv, id: item_id}
    order: {path: orders/, id: order_id, time: ordered_at, references: {user_id: user, item_id: item}}
target: {type: user, path: churn.csv, label: churned}
model: {type: auto}
predict: {as_of: "{date}"}  # every user, as of the day of the run
