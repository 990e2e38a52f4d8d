/** A trainer's state as a safetensors file, which Python's `Trainer.load_state` reads too. */

import { converted, type HostTensor, show } from "./arrays.js";
import { InputError } from "./errors.js";
import { Progress } from "./loop.js";
import * as safetensors from "./safetensors.js";
import { type Slot, WEIGHT } from "./step-file.js";

const [FORMAT_VERSION, KEY] = [1, "ort_ops.fit"];
const REMEDY = "Use the model and the options that the state was trained with.";
/** What a Python checkpoint's file holds beside the state. */
const NOT_STATE = /^(best|history)\//;

export interface Saved {
  tensors: Map<string, HostTensor>;
  progress?: Progress;
  labels?: readonly string[] | null;
}

export function save({ tensors, progress, labels }: Saved): Uint8Array<ArrayBuffer> {
  // JSON has no NaN or infinity.
  const text = JSON.stringify({ format_version: FORMAT_VERSION, progress, labels }, (_, found) =>
    typeof found === "number" && !Number.isFinite(found) ? String(found) : found,
  );
  return safetensors.write({ tensors, metadata: { [KEY]: text } });
}

function fitOf(text: string | undefined): Omit<Saved, "tensors"> {
  if (text === undefined) return {};
  try {
    const { format_version, progress, labels } = JSON.parse(text);
    if (format_version !== FORMAT_VERSION) {
      throw new InputError(`The state has format ${format_version}, but this ort-ops reads 1. Upgrade ort-ops.`);
    }
    for (const row of progress.history) for (const name of Object.keys(row)) row[name] = Number(row[name]);
    return { progress: Object.assign(new Progress(), progress), labels };
  } catch (error) {
    throw error instanceof InputError ? error : new InputError(`The state's '${KEY}' is damaged. Save it again.`);
  }
}

/** All of the weights, with all of the optimiser's state or none. */
export function load(bytes: Uint8Array, slots: readonly Slot[]): Saved {
  const { tensors: given, metadata } = safetensors.read(bytes);
  const [names, own] = [[...given.keys()].filter((name) => !NOT_STATE.test(name)), new Set(slots.map((x) => x.name))];
  const extra = names.find((name) => !own.has(name));
  if (extra !== undefined) throw new InputError(`The state has '${extra}', which this Trainer has not. ${REMEDY}`);
  const onlyWeights = names.every((name) => name.startsWith(WEIGHT));
  const tensors = new Map<string, HostTensor>();
  for (const { name, type, shape } of slots.filter((slot) => slot.name.startsWith(WEIGHT) || !onlyWeights)) {
    const found = given.get(name);
    if (!found) throw new InputError(`The state lacks '${name}'. ${REMEDY}`);
    if (found.dims.join() !== shape.join()) {
      throw new InputError(`'${name}' has shape ${show(found.dims)}, but needs ${show(shape)}. ${REMEDY}`);
    }
    const tensor = converted(found, type, name);
    const bad = (tensor.data as Float32Array).findIndex(Number.isNaN);
    if (bad >= 0) throw new InputError(`${name}[${bad}] is nan. Use an earlier state.`);
    tensors.set(name, tensor);
  }
  return { tensors, ...fitOf(metadata[KEY]) };
}
