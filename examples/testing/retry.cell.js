// Three minutes of back-off, which the virtual clock skips.
// virtual-clock: 2026-03-01T09:00Z
// expect-calls: 3
// expect-output: the bank is busy
// expect: {"receipt": "R-1", "at": "2026-03-01T09:03"}
for (let attempt = 1; attempt <= 5; attempt++) {
  try {
    const receipt = await tools.charge({ order: 7, cents: 4200 });
    return { receipt, at: new Date().toISOString().slice(0, 16) };
  } catch (error) {
    text(error.message);
    await new Promise((resolve) => setTimeout(resolve, attempt * 60_000));
  }
}
