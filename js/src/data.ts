/** What `fit` and `evaluate` take, as a sequence of batches. */

import { takeRows } from "./arrays.js";
import { type Batch, byName, checked, type Feeds, OFFSETS } from "./batches.js";
import { InputError } from "./errors.js";
import type { Manifest } from "./step-file.js";

type Batches = Iterable<Batch> | AsyncIterable<Batch>;
/** All rows in one batch, or batches, or a function from the epoch's number, counted from 0, to batches. */
export type Data = Batch | Batches | ((epoch: number) => Batches);

export interface Batching {
  batch_size: number;
  shuffle: boolean;
  drop_last: boolean;
}

export interface Source {
  /** How many batches an epoch has, if that is known. */
  count: number | undefined;
  /** Equal for sources that give the same batches. */
  order: string;
  batches(epoch: number): AsyncIterable<() => Feeds>;
}

/** A function of its arguments alone, so that an epoch can be resumed. */
function permutation(rows: number, seed: number, epoch: number): Uint32Array {
  const mixed = (x: number) => {
    const first = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
    const second = Math.imul(first ^ (first >>> 13), 0xc2b2ae35);
    return (second ^ (second >>> 16)) >>> 0;
  };
  const [order, key] = [new Uint32Array(rows), mixed(mixed(seed) + epoch + 1)];
  for (let row = 0; row < rows; row++) {
    const place = Math.floor((mixed(mixed(row) + key) / 2 ** 32) * (row + 1));
    order[row] = order[place] ?? 0;
    order[place] = row;
  }
  return order;
}

function ofRows(all: Feeds, manifest: Manifest, { batch_size, shuffle, drop_last }: Batching): Source {
  if ([...all.keys()].some((name) => OFFSETS.test(name))) {
    throw new InputError("Ragged inputs cannot be cut into batches here. Pass an array of batches.");
  }
  const split = [...all].filter(([, { dims }]) => dims.length);
  const rows = split[0]?.[1].dims[0] ?? 0;
  for (const [name, { dims }] of split) {
    if (dims[0] !== rows) throw new InputError(`'${name}' has ${dims[0]} rows, but '${split[0]?.[0]}' has ${rows}.`);
  }
  const count = (drop_last ? Math.floor : Math.ceil)(rows / batch_size);
  const batch = (chosen: Uint32Array): Feeds =>
    new Map([...all, ...split.map(([name, tensor]) => [name, takeRows(tensor, chosen)] as const)]);
  // A model with a fixed batch size would otherwise fail only at the end of the first epoch.
  if (count && !drop_last)
    checked(batch(new Uint32Array(rows % batch_size || batch_size)), manifest.step.inputs, manifest);
  return {
    count,
    order: [rows, batch_size, shuffle].join(),
    async *batches(epoch) {
      const order = shuffle ? permutation(rows, manifest.seed, epoch) : Uint32Array.from({ length: rows }, (_, i) => i);
      for (let index = 0; index < count; index++) {
        yield () => batch(order.subarray(index * batch_size, (index + 1) * batch_size));
      }
    },
  };
}

function isBatches(data: unknown): data is Batches {
  return typeof data === "object" && data !== null && (Symbol.iterator in data || Symbol.asyncIterator in data);
}

export function open(data: Data, manifest: Manifest, batching: Batching, passes: number): Source {
  const named = (batch: Batch) => byName(batch, manifest.step.inputs, manifest);
  if (typeof data !== "function" && !isBatches(data)) return ofRows(named(data), manifest, batching);
  if (passes > 1 && "next" in data) {
    throw new InputError("An iterator gives its batches only once. Pass a function that makes one for each epoch.");
  }
  const count = Array.isArray(data) ? data.length : undefined;
  return {
    count,
    order: String(count),
    async *batches(epoch) {
      const batches = typeof data === "function" ? data(epoch) : data;
      if (!isBatches(batches)) throw new InputError("The data's function must return an iterable of batches.");
      for await (const batch of batches) yield () => named(batch);
    },
  };
}
