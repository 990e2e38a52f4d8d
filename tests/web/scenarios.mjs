// What the tests ask of a runtime. Each function gets the runtime and a job's files, and returns what it saw.
import { Trainer } from "ort-ops";

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  bool: Uint8Array,
};

export async function batchesOf(ort, files) {
  const [listed, batches] = [JSON.parse(new TextDecoder().decode(await files.read("batches.json"))), []];
  for (const batch of listed) {
    batches.push({});
    for (const { name, type, dims, file } of batch) {
      const data = new ARRAYS[type](new Uint8Array(await files.read(file)).buffer);
      batches.at(-1)[name] = new ort.Tensor(type, data, dims);
    }
  }
  return batches;
}

/** Trains, and then goes every way out. */
export async function train({ ort, options, files }, { count, first = 0, resume = false, only_steps = false }) {
  const [trainer, batches] = [
    await Trainer.open(ort, await files.read("step.onnx"), options),
    await batchesOf(ort, files),
  ];
  if (resume) await trainer.load_state(await files.read("given.safetensors"));
  const losses = [];
  for (let index = first; index < first + count; index++) {
    losses.push(await trainer.step(batches[index % batches.length]));
    if (index === first + 1) await trainer.save(); // which must not disturb the steps after it
  }
  const seen = { losses, steps: trainer.steps };
  if (!only_steps) {
    seen.evaluated = await trainer.evaluate(batches);
    seen.predicted = Array.from(Object.values(await trainer.predict(batches[0]))[0].data);
    await files.write("exported.onnx", await trainer.export());
  }
  await files.write("state.safetensors", await trainer.save());
  await trainer.release();
  return seen;
}

/** Counts what WebGPU is asked to do from now on. */
function watchGpu() {
  const counts = { buffers: 0, uploaded: 0, downloaded: 0 };
  const watch = (owner, method, note) => {
    const original = owner.prototype[method];
    owner.prototype[method] = function (...given) {
      note(this, ...given);
      return original.apply(this, given);
    };
  };
  const { GPUBufferUsage, GPUDevice, GPUQueue, GPUBuffer } = globalThis;
  const isKept = ({ usage }) => usage & GPUBufferUsage.STORAGE;
  watch(GPUDevice, "createBuffer", (_, wanted) => {
    counts.buffers += isKept(wanted) ? 1 : 0;
    counts.uploaded += wanted.mappedAtCreation ? wanted.size : 0;
  });
  watch(GPUBuffer, "destroy", (buffer) => (counts.buffers -= isKept(buffer) ? 1 : 0));
  watch(
    GPUQueue,
    "writeBuffer",
    (_, to, __, data, ___, size) => (counts.uploaded += isKept(to) ? (size ?? data.byteLength) : 0),
  );
  watch(GPUBuffer, "mapAsync", (buffer) => (counts.downloaded += buffer.size));
  return counts;
}

/** Memory and traffic after a warm-up, and again after `count` more steps. One batch in 50 is bad. */
export async function endure({ ort, options, files }, { count, warm_up }) {
  const gpu = globalThis.GPUDevice && watchGpu();
  const [trainer, [batch]] = [
    await Trainer.open(ort, await files.read("step.onnx"), options),
    await batchesOf(ort, files),
  ];
  const bad = {
    ...batch,
    x: new ort.Tensor(
      batch.x.data.map(() => Number.NaN),
      batch.x.dims,
    ),
  };
  const [seen, refusals] = [[], new Set()];
  for (const steps of [warm_up, count]) {
    for (let index = 0; index < steps; index++) {
      await trainer.step(batch);
      if (index % 50 === 0) await trainer.step(bad).catch((error) => refusals.add(error.name));
    }
    for (const _ of [0, 1]) {
      globalThis.gc?.();
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    seen.push(gpu ? { ...gpu } : process.memoryUsage());
  }
  await trainer.release();
  return { before: seen[0], after: seen[1], refusals: [...refusals], steps: trainer.steps };
}
