// Page through the shipped orders.
const orders = [];
for (let cursor = 0; cursor !== null; ) {
  const page = await tools.list_orders({ status: "shipped", cursor });
  orders.push(...page.orders);
  cursor = page.next_cursor;
}

// Look all their customers up at once. One that fails must not sink the rest.
const ids = [...new Set(orders.map((order) => order.customer_id))];
const countries = new Map();
for (const lookup of await Promise.allSettled(ids.map((id) => tools.get_customer({ id })))) {
  if (lookup.status === "fulfilled") countries.set(lookup.value.id, lookup.value.country);
  else text(`Skipped: ${lookup.reason.message}`);
}

const cents = {};
for (const order of orders) {
  const country = countries.get(order.customer_id) ?? "unknown";
  cents[country] = (cents[country] ?? 0) + order.total_cents;
}
const ranked = Object.entries(cents).sort((a, b) => b[1] - a[1]);
return Object.fromEntries(ranked.map(([country, sum]) => [country, sum / 100]));
