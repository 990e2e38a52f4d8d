// One contender of benchmarks/web.py. For each line of its input it trains for a while, and prints a step's time.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const [contender, folder, threads] = process.argv.slice(2);
const { name, shape, rate, seconds } = JSON.parse(readFileSync(`${folder}/job.json`));
const bytes = (file) => new Uint8Array(readFileSync(`${folder}/${file}`));
const [images, labels] = [new Float32Array(bytes("x").buffer), new Int32Array(bytes("target").buffer)];

async function ours(module) {
  const [ort, { Trainer }] = [await import(module), await import("ort-ops")];
  ort.env.wasm.numThreads = Number(threads);
  const trainer = await Trainer.open(ort, bytes("step.onnx"), { intraOpNumThreads: Number(threads) });
  const batch = { [name]: new ort.Tensor(images, shape), target: new ort.Tensor(labels, [shape[0]]) };
  return () => trainer.step(batch);
}

/** The small CNN of web.py. */
async function tensorflow(backend, module) {
  const tf = await import("@tensorflow/tfjs");
  if (module) await import(module);
  tf.enableProdMode();
  if (!(await tf.setBackend(backend))) throw new Error("it does not start");
  const [rows, , side] = shape;
  const block = (filters, more) => [
    tf.layers.conv2d({ filters, kernelSize: 3, padding: "same", activation: "relu", ...more }),
    tf.layers.maxPooling2d({ poolSize: 2 }),
  ];
  const head = [tf.layers.flatten(), tf.layers.dense({ units: 10 })];
  const model = tf.sequential({ layers: [...block(16, { inputShape: [side, side, 1] }), ...block(32), ...head] });
  const [x, target] = [tf.tensor(images, [rows, side, side, 1]), tf.oneHot(tf.tensor(labels), 10)];
  const optimizer = tf.train.adam(rate);
  const loss = () => tf.losses.softmaxCrossEntropy(target, model.apply(x, { training: true }));
  return () => tf.tidy(() => optimizer.minimize(loss, true).dataSync()[0]);
}

const CONTENDERS = {
  "ort-ops, Node": () => ours("onnxruntime-node"),
  "ort-ops, WebAssembly": () => ours("onnxruntime-web"),
  "TensorFlow.js, cpu": () => tensorflow("cpu"),
  "TensorFlow.js, wasm": () => tensorflow("wasm", "@tensorflow/tfjs-backend-wasm"),
  "TensorFlow.js, Node": () => tensorflow("tensorflow", "@tensorflow/tfjs-node"),
};

try {
  const step = await CONTENDERS[contender]();
  console.log(JSON.stringify({ loss: await step() }));
  for await (const _ of createInterface({ input: process.stdin })) {
    let [count, start] = [0, performance.now()];
    do {
      await step();
      count++;
    } while (performance.now() - start < seconds * 1e3);
    console.log((performance.now() - start) / count);
  }
} catch (error) {
  console.log(JSON.stringify({ failure: error.message.split("\n")[0].split(" imported from")[0] }));
}
process.exit();
