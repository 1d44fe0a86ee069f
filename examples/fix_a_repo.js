async function sh(cmd, workdir) {
  let result = await tools.exec_command({ cmd, workdir });
  let output = result.output;
  while (result.session_id) {
    result = await tools.write_stdin({ session_id: result.session_id });
    output += result.output;
  }
  return { ok: result.exit_code === 0, output };
}
const lastLine = (text) => text.trim().split("\n").at(-1);

const clone = await sh('git clone --quiet "$ORIGIN" stats');
if (!clone.ok) throw new Error(clone.output);

const before = await sh("python -B -m unittest", "stats");
text(`Before: ${lastLine(before.output)}`);

await tools.apply_patch(`*** Begin Patch
*** Update File: stats/stats.py
@@ def median(numbers):
-    ordered = list(numbers)
+    ordered = sorted(numbers)
*** End Patch`);

const after = await sh("python -B -m unittest", "stats");
text(`After: ${lastLine(after.output)}`);
text((await sh("git diff --shortstat", "stats")).output.trim());
return after.ok;
