// Drives the gateway with the official TypeScript client: give a URL, or a command.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [target, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" }, { capabilities: { elicitation: {} } });
const asked = [];
client.setRequestHandler(ElicitRequestSchema, ({ params }) => {
  asked.push(params.message.match(/(\w+)\(/)[1]);
  return { action: "accept", content: {} };
});
await client.connect(
  target.startsWith("http:")
    ? new StreamableHTTPClientTransport(new URL(target), {
        requestInit: { headers: { Authorization: `Bearer ${process.env.CODEMODE_TOKEN}` } },
      })
    : new StdioClientTransport({ command: target, args }),
);

const call = (name, input) => client.callTool({ name, arguments: input });
const { tools } = await client.listTools();
const started = await call("exec", {
  code: "store('n', await tools.double({n: 21})); yield_control(); await tools.double({n: 0})",
});
await call("wait", { cell_id: started.content[0].text.match(/cell ID (\w+)/)?.[1] });
const loaded = await call("exec", { code: "load('n')" });
const wiped = await call("exec", { code: "await tools.wipe()" });
console.log(JSON.stringify({ names: tools.map((tool) => tool.name), loaded, asked, wiped }));
await client.close();
