// Runs a scenario for each line of its input, on the runtime that its argument names, and prints the result as a line.
import { readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { build } from "esbuild";
import { chromium } from "playwright-core";
import { endure, train } from "./scenarios.mjs";

async function inNode(module) {
  const ort = await import(module);
  ort.env.wasm.numThreads = 1;
  return ({ folder, scenario, settings }) => {
    const files = {
      read: (name) => readFile(join(folder, name)),
      write: (name, x) => writeFile(join(folder, name), x),
    };
    return { endure, train }[scenario]({ ort, options: { intraOpNumThreads: 1 }, files }, settings);
  };
}

async function onWebGpu(bundle) {
  const here = import.meta.dirname;
  const bundled = await build({
    entryPoints: [join(here, "scenarios.mjs")],
    bundle: true,
    format: "esm",
    write: false,
  });
  let folder;
  const server = createServer(async (request, response) => {
    const [, place, name] = request.url.split("/");
    const path = join(place === "ort" ? join(here, "node_modules/onnxruntime-web/dist") : (folder ?? here), name ?? "");
    if (request.method === "PUT") return response.end(await writeFile(path, request));
    response.setHeader(
      "content-type",
      path.endsWith("wasm") ? "application/wasm" : place ? "text/javascript" : "text/html",
    );
    response.end(name ? await readFile(path) : place ? bundled.outputFiles[0].text : "");
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];
  browser = await chromium.launch({ executablePath: process.env.ORT_OPS_CHROMIUM, args });
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/`);
  return (job) => {
    folder = job.folder;
    return page.evaluate(
      async ({ bundle, scenario, settings }) => {
        const [ort, loaded] = [await import(`/ort/${bundle}.bundle.min.mjs`), await import("/scenarios.mjs")];
        const files = {
          read: async (name) => (await fetch(`/job/${name}`, { cache: "no-store" })).arrayBuffer(),
          write: (name, body) => fetch(`/job/${name}`, { method: "PUT", body }),
        };
        return loaded[scenario]({ ort, options: { executionProviders: ["webgpu"] }, files }, settings);
      },
      { ...job, bundle },
    );
  };
}

let browser;
const RUNTIMES = {
  node: () => inNode("onnxruntime-node"),
  wasm: () => inNode("onnxruntime-web"),
  webgpu: () => onWebGpu("ort.webgpu"),
  // The older WebGPU kernels, which an import of plain onnxruntime-web gives.
  jsep: () => onWebGpu("ort"),
};
const run = await RUNTIMES[process.argv[2]]();
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await run(JSON.parse(line)).catch((error) => ({ error: error.stack }))));
}
await browser?.close();
process.exit();
