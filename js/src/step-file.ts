/** Reads what `ort_ops.training_model(..., runtime="web")` writes. docs/formats.md describes it. */

import { fromBytes, type HostTensor, joined, type Type } from "./arrays.js";
import { causeOf, ModelError } from "./errors.js";
import * as onnx from "./onnx.js";

const [FORMAT_VERSION, MANIFEST_KEY] = [1, "ort_ops.web"];
const REMEDY = 'Make one with ort_ops.training_model(model, loss=..., runtime="web", path=...).';
export const [WEIGHT, NEXT, OUTPUT] = ["weight/", "next/", "output/"];

export interface Input {
  name: string;
  type: Type;
  /** A string names a size that each batch chooses. */
  shape: (number | string)[] | null;
}

export interface Target {
  name: string;
  output: string;
  kind: "values" | "binary" | "classes";
  probabilities?: boolean;
  classes: number | null;
  axis: number;
  ignore_index: number | null;
}

export interface Slot {
  name: string;
  type: Type;
  shape: number[];
}

export type GraphName = "step" | "evaluation" | "prediction";

export type Manifest = Record<GraphName, { inputs: Input[]; messages: string[]; initializers?: string[] }> & {
  format_version: number;
  export: { initializers: string[]; weights: Record<string, string> };
  state: Slot[];
  targets: Target[];
  trained: string[];
  unused: string[];
  batches_per_update: number;
  seed: number;
  labels: string[] | null;
};

function manifestOf(bytes: Uint8Array): Manifest {
  const metadata = onnx.metadataOf(bytes);
  const text = metadata.get(MANIFEST_KEY);
  if (text === undefined) {
    const found = metadata.has("ort_ops.step") ? "a step for Python and C" : "not a whole training step";
    throw new ModelError(`This file is ${found}. ${REMEDY}`);
  }
  const manifest: Manifest = JSON.parse(text);
  if (manifest.format_version !== FORMAT_VERSION) {
    const versions = `format ${manifest.format_version}, but this ort-ops reads ${FORMAT_VERSION}`;
    throw new ModelError(`The step has ${versions}. Upgrade ort-ops.`);
  }
  return manifest;
}

export class StepFile {
  private constructor(
    readonly manifest: Manifest,
    /** The step alone, so that its session holds no more. */
    private readonly step: Uint8Array,
    private readonly tensors: Map<string, Uint8Array>,
  ) {}

  /** The file and the state that it starts from. Neither refers to `bytes`. */
  static read(bytes: Uint8Array): [StepFile, Map<string, HostTensor>] {
    try {
      const manifest = manifestOf(bytes);
      const parts = onnx.contents(bytes, onnx.MODEL.trainingInfo);
      const initializers = (field: number) => onnx.initializersOf(parts.flatMap((part) => onnx.contents(part, field)));
      const kept = onnx.fieldsOf(bytes).filter((field) => field.number !== onnx.MODEL.trainingInfo);
      const step = joined(kept.map((field) => field.whole));
      const tensors = onnx.initializersOf(onnx.contents(step, onnx.MODEL.graph));
      for (const [name, tensor] of initializers(onnx.TRAINING_INFO.algorithm)) tensors.set(name, joined([tensor]));
      const file = new StepFile(manifest, step, tensors);
      file.tensor(`${MANIFEST_KEY}/export`); // the last part: without it, all first values would pass for zeros
      const first = initializers(onnx.TRAINING_INFO.initialization);
      const state = manifest.state.map(({ name, type, shape }): [string, HostTensor] => {
        const stored = first.get(name);
        return [name, fromBytes(type, shape, stored && onnx.rawData(stored))];
      });
      return [file, new Map(state)];
    } catch (error) {
      if (error instanceof ModelError) throw error;
      const start = new TextDecoder().decode(bytes.subarray(0, 64)).trimStart();
      const hint = /^(<|version https:)/.test(start) ? "It is text: a web page or a Git LFS pointer, perhaps. " : "";
      throw new ModelError(`This is not a whole ONNX file (${causeOf(error)}). ${hint}Fetch or copy it again.`);
    }
  }

  private tensor(name: string): Uint8Array {
    const found = this.tensors.get(name);
    if (!found) throw new ModelError(`The step file lacks '${name}'. A tool may have rewritten it. ${REMEDY}`);
    return found;
  }

  private attached(name: GraphName | "export", more: Uint8Array[][] = [], metadata = {}): Uint8Array<ArrayBuffer> {
    const shared = (this.manifest[name].initializers ?? []).map((each) => [this.tensor(each)]);
    return onnx.completed(onnx.rawData(this.tensor(`${MANIFEST_KEY}/${name}`)), [...shared, ...more], metadata);
  }

  model(name: GraphName): Uint8Array {
    return name === "step" ? this.step : this.attached(name);
  }

  export(state: Map<string, HostTensor>, labels: readonly string[] | null): Uint8Array<ArrayBuffer> {
    const names = new Map(Object.entries(this.manifest.export.weights));
    const weights = [...state].flatMap(([held, tensor]) => {
      const name = names.get(held);
      return name === undefined ? [] : [onnx.floatTensor(name, tensor)];
    });
    return this.attached("export", weights, labels ? { "ort_ops.labels": JSON.stringify(labels) } : {});
  }
}
