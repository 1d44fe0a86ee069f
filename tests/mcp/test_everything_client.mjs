// Prints what the official TypeScript client gets of server-everything, from the given command.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" }, { capabilities: { elicitation: {} } });
const seen = { asked: [], progress: [] };
client.setRequestHandler(types.ElicitRequestSchema, ({ params }) => {
  seen.asked.push([params.message, params.requestedSchema]);
  return { action: "accept", content: { name: "Ada" } };
});
// Not `onprogress`, which misses a report that arrives together with the result.
client.setNotificationHandler(types.ProgressNotificationSchema, ({ params }) => {
  if (!params.message?.startsWith("Running.")) seen.progress.push([params.progress, params.total]);
});
await client.connect(new StdioClientTransport({ command, args, env: process.env, stderr: "ignore" }));

const call = (name, input, _meta) =>
  client.callTool(
    args[0] === "serve"
      ? { name: "exec", arguments: { code: `tools["all__${name}"](${JSON.stringify(input)})` }, _meta }
      : { name, arguments: input, _meta },
  );

seen.resources = (await client.listResources()).resources;
seen.templates = (await client.listResourceTemplates()).resourceTemplates;
seen.read = await client.readResource({ uri: seen.resources[0].uri });
seen.made = (await client.readResource({ uri: "demo://resource/dynamic/text/7" })).contents[0].uri;
seen.prompts = (await client.listPrompts()).prompts;
seen.prompt = await client.getPrompt({ name: "args-prompt", arguments: { city: "Oslo" } });
seen.completion = await client.complete({
  ref: { type: "ref/prompt", name: "completable-prompt" },
  argument: { name: "department", value: "E" },
});
await call("trigger-long-running-operation", { duration: 0.3, steps: 3 }, { progressToken: 1 });
seen.heard = JSON.stringify(await call("trigger-elicitation-request", {})).includes("Ada");

const updated = new Promise((resolve) =>
  client.setNotificationHandler(types.ResourceUpdatedNotificationSchema, resolve),
);
await client.subscribeResource({ uri: seen.resources[0].uri });
await call("toggle-subscriber-updates", {});
seen.updated = (await updated).params.uri;
await call("toggle-subscriber-updates", {});
console.log(JSON.stringify(seen));
await client.close();
