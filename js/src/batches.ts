/** Checks a batch against a graph's inputs, and converts it to their types. */

import type { Tensor } from "onnxruntime-common";
import { ARRAYS, converted, type HostTensor, show } from "./arrays.js";
import { InputError, quoted } from "./errors.js";
import type { Input, Manifest } from "./step-file.js";

/** Tensors by input name. */
export type Batch = Readonly<Record<string, Tensor>>;
export type Feeds = Map<string, HostTensor>;

export const OFFSETS = /\.offsets\.\d+$/;

function onHost(name: string, given: Tensor | undefined): HostTensor {
  if (!Array.isArray(given?.dims) || typeof given.type !== "string") {
    throw new InputError(`'${name}' is not a tensor. Make it with new ort.Tensor(type, data, dims).`);
  }
  if (given.location && !given.location.startsWith("cpu")) {
    const remedy = given.location === "none" ? "It was disposed of." : "Call its getData first.";
    throw new InputError(`'${name}' holds no data on the CPU. ${remedy}`);
  }
  if (!Object.hasOwn(ARRAYS, given.type)) {
    throw new InputError(`'${name}' has type ${given.type}. Convert it to float32, or to int32 if it is whole.`);
  }
  return { type: given.type, dims: given.dims, data: given.data } as HostTensor;
}

function fitted(tensor: HostTensor, { name, shape }: Input, manifest: Manifest): HostTensor {
  if (!shape) return tensor;
  const target = manifest.targets.find((each) => each.name === name);
  const isColumn = (sizes: readonly unknown[]) => sizes.length === 1 || (sizes.length === 2 && sizes[1] === 1);
  const dims =
    target && isColumn(shape) && isColumn(tensor.dims) ? [tensor.data.length, 1].slice(0, shape.length) : tensor.dims;
  const fitsFrom = (first: number) =>
    dims.length === shape.length && shape.every((size, i) => i < first || typeof size !== "number" || size === dims[i]);
  if (fitsFrom(0)) return { ...tensor, dims };
  let hint = "";
  if (fitsFrom(1)) hint = ` It takes only batches of ${shape[0]}; export it with a dynamic first axis for other sizes.`;
  else if (target?.kind === "classes" && dims.length > shape.length) hint = " Give class numbers, not one-hot rows.";
  throw new InputError(`'${name}' has shape ${show(tensor.dims)}, but the model needs ${show(shape)}.${hint}`);
}

/** One tensor for each input. Those that only the loss reads may be there in any case. */
export function byName(batch: Batch, inputs: readonly Input[], manifest: Manifest): Feeds {
  const expected = quoted(inputs.map(({ name }) => name));
  if (typeof batch !== "object" || batch === null || Array.isArray(batch) || Array.isArray(batch.dims)) {
    throw new InputError(`A batch is an object with the tensors ${expected}.`);
  }
  const known = [...inputs, ...manifest.step.inputs].map(({ name }) => name).concat(manifest.unused);
  const extra = Object.keys(batch).find((name) => !known.includes(name));
  if (extra !== undefined) throw new InputError(`The data has '${extra}', but the inputs are ${expected}.`);
  const missing = inputs.map(({ name }) => name).filter((name) => !Object.hasOwn(batch, name));
  if (missing.length) throw new InputError(`The data lacks ${quoted(missing)}. The inputs are ${expected}.`);
  return new Map(inputs.map(({ name, type }) => [name, converted(onHost(name, batch[name]), type, name)]));
}

export function checked(given: Feeds, inputs: readonly Input[], manifest: Manifest): Feeds {
  const [feeds, sizes]: [Feeds, Map<string, [number, string]>] = [new Map(), new Map()];
  for (const input of inputs) {
    const tensor = fitted(given.get(input.name) as HostTensor, input, manifest);
    tensor.dims.forEach((size, axis) => {
      const symbol = input.shape?.[axis];
      if (typeof symbol !== "string") return;
      const [first, owner] = sizes.get(symbol) ?? [size, input.name];
      sizes.set(symbol, [first, owner]);
      if (size !== first) {
        const found = `'${input.name}' has shape ${show(tensor.dims)}, so its size ${symbol} is ${size}`;
        throw new InputError(`${found}, but '${owner}' makes that ${first}.`);
      }
    });
    feeds.set(input.name, tensor);
  }
  return feeds;
}

/** How many examples a batch holds. Those of a ragged input are its outermost sequences. */
export function rowCount(feeds: Feeds): number {
  const lengths = [...feeds].flatMap(([name, { dims }]) => (OFFSETS.test(name) ? [] : dims.slice(0, 1)));
  const rows = lengths.length ? (lengths.find(Boolean) ?? 0) : 1;
  const offsets = [...feeds].find(([name]) => name.endsWith(".offsets.0"));
  return rows && offsets ? offsets[1].data.length - 1 : rows;
}
