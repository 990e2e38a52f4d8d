// Runs a model that ort-ops wrote under onnxruntime-web, which needs no plugin.
//
//   node serve.mjs MODEL.onnx FEEDS.json
//
// The feeds are {"x": {"type": "float32", "dims": [1, 2], "data": [0.5, 3]}, ...}. Prints the outputs as JSON.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const [model, feedsFile] = process.argv.slice(2);
const feeds = {};
for (const [name, { type, dims, data }] of Object.entries(JSON.parse(readFileSync(feedsFile, "utf8")))) {
  feeds[name] = new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
}
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(model));
const outputs = Object.entries(await session.run(feeds)).map(([name, { data }]) => [name, Array.from(data, Number)]);
console.log(JSON.stringify(Object.fromEntries(outputs)));
