// Trains away from the page's thread. Each request names a function of `requests`, and gets one answer.
import { del, get, set } from "idb-keyval";
import { Trainer } from "ort-ops";
import { BATCH_SIZE, SIDE } from "./settings.js";

const MODES = ["head", "all"];
const runtime = chooseRuntime();
let current;
let stopping = new AbortController();

/** A software GPU is slower than WebAssembly, so it is used only on request. */
async function chooseRuntime() {
  const adapter = await navigator.gpu?.requestAdapter();
  const hasGpu = adapter && !adapter.info.isFallbackAdapter;
  const asked = new URL(location.href).searchParams.get("backend");
  const backend = ["wasm", "webgpu"].includes(asked) ? asked : hasGpu ? "webgpu" : "wasm";
  return { backend, ort: await import(new URL(`ort.${backend}.bundle.min.mjs`, location.href)) };
}

async function close() {
  await current?.trainer.release();
  current = undefined;
}

async function open(mode) {
  if (current?.mode === mode) return current;
  await close();
  const [{ ort, backend }, response] = await Promise.all([runtime, fetch(`${mode}.onnx`)]);
  if (!response.ok) throw new Error(`${mode}.onnx did not load (${response.status}). Start the server again.`);
  const trainer = await Trainer.open(ort, await response.arrayBuffer(), { executionProviders: [backend] });
  const saved = await get(`run/${mode}`);
  if (saved) await trainer.load_state(await saved.state.arrayBuffer());
  current = { mode, trainer, losses: saved?.losses ?? [] };
  return current;
}

async function tensorOf(images) {
  const area = SIDE * SIDE;
  const data = new Float32Array(images.length * 3 * area);
  for (let plane = 0; plane < images.length * 3; plane++) {
    const pixels = images[Math.floor(plane / 3)];
    for (let place = 0; place < area; place++) data[plane * area + place] = pixels[4 * place + (plane % 3)] / 255;
  }
  return new (await runtime).ort.Tensor(data, [images.length, 3, SIDE, SIDE]);
}

const requests = {
  async open({ mode }) {
    return { backend: (await runtime).backend, losses: (await open(mode)).losses };
  },

  async train({ mode, classes, epochs }) {
    const { trainer, losses } = await open(mode);
    const numbers = Int32Array.from(classes.flatMap(({ images }, number) => images.map(() => number)));
    const image = await tensorOf(classes.flatMap(({ images }) => images));
    const target = new (await runtime).ort.Tensor(numbers, [numbers.length]);
    const save = async () => set(`run/${mode}`, { state: new Blob([await trainer.save()]), losses });
    const on_step = (loss) => {
      losses.push(loss);
      postMessage({ loss });
    };
    const { signal } = stopping;
    try {
      await trainer.fit({ image, target }, { epochs, batch_size: BATCH_SIZE, signal, on_step, on_epoch: save });
    } catch (error) {
      if (error !== signal.reason) throw error;
      await save();
    }
    return !signal.aborted;
  },

  async predict({ mode, pixels, count }) {
    const { logits } = await (await open(mode)).trainer.predict({ image: await tensorOf([pixels]) });
    const scores = Array.from(logits.data).slice(0, count);
    const weights = scores.map((score) => Math.exp(score - Math.max(...scores)));
    return weights.map((weight) => weight / weights.reduce((total, each) => total + each));
  },

  async export({ mode, labels }) {
    const { trainer } = await open(mode);
    trainer.labels = labels;
    return new Blob([await trainer.export()]);
  },

  async forget() {
    await close();
    for (const mode of MODES) await del(`run/${mode}`);
  },
};

addEventListener("message", async ({ data: { name, ...given }, ports: [port] }) => {
  if (name === "stop") return stopping.abort();
  stopping = new AbortController();
  try {
    port.postMessage({ result: await requests[name](given) });
  } catch (error) {
    const isFull = error.name === "QuotaExceededError";
    port.postMessage({
      failure: isFull ? "The browser has no room to keep this run. Free some space." : error.message,
    });
  }
});
