import type { Tensor } from "onnxruntime-common";
import { bytesOf, fromBytes, viewOf } from "./arrays.js";
import { type Batch, byName, checked } from "./batches.js";
import * as sources from "./data.js";
import { checkOptions, InputError, whole } from "./errors.js";
import * as exchange from "./exchange.js";
import { fit, Progress, type Row } from "./loop.js";
import { choose, evaluate, type Metrics } from "./metrics.js";
import { checkRuntime, type Runtime, type SessionOptions } from "./runtime.js";
import { OUTPUT, StepFile, WEIGHT } from "./step-file.js";
import { LEARNING_RATE, Stepper } from "./stepper.js";
import { inTurn } from "./turns.js";

export interface EvaluateOptions {
  /** For data that is all rows in one batch. The default is 32. */
  batch_size?: number;
  metrics?: Metrics;
}

export interface FitOptions extends EvaluateOptions {
  epochs?: number;
  shuffle?: boolean;
  drop_last?: boolean;
  validation?: sources.Data;
  /** Stops before the next batch, and `fit` rejects with the signal's reason. */
  signal?: AbortSignal;
  /** These two are awaited, and may call `save`, `evaluate` and `predict`. */
  on_step?: (loss: number, steps: number) => unknown;
  on_epoch?: (row: Row) => unknown;
}

const EVALUATE_OPTIONS = ["batch_size", "metrics"];
const FIT_OPTIONS = [
  ...EVALUATE_OPTIONS,
  "epochs",
  "shuffle",
  "drop_last",
  "validation",
  "signal",
  "on_step",
  "on_epoch",
];

/** Trains a model from its step file. Calls take effect in the order in which they are made. */
export class Trainer {
  #stepper: Stepper;
  #progress = new Progress();
  #labels: readonly string[] | null;
  /** A rate that was set, and whose turn is yet to come. */
  #nextRate: number | undefined;
  #isFitting = false;

  private constructor(stepper: Stepper) {
    this.#stepper = stepper;
    this.#labels = stepper.file.manifest.labels;
  }

  /** `bytes` is a file from `ort_ops.training_model(..., runtime="web")`. `options` go to ONNX Runtime. */
  static async open(ort: Runtime, bytes: Uint8Array | ArrayBuffer, options: SessionOptions = {}): Promise<Trainer> {
    checkRuntime(ort, options);
    const [file, state] = StepFile.read(viewOf(bytes, "The step file"));
    const stepper = new Stepper(ort, file, options);
    stepper.write(state);
    await inTurn(() => stepper.session("step"));
    return new Trainer(stepper);
  }

  /** How many batches have been trained on. */
  get steps(): number {
    return this.#stepper.steps;
  }

  /** What all calls of `fit` measured: a row for each epoch. */
  get history(): Row[] {
    return this.#progress.history.map((row) => ({ ...row }));
  }

  /** The learning rate, before any schedule scales it. It can be set between steps. */
  get lr(): number {
    return this.#nextRate ?? this.#stepper.lr;
  }

  set lr(rate: number) {
    if (typeof rate !== "number" || !Number.isFinite(Math.fround(rate)) || rate < 0) {
      throw new InputError(`lr is ${rate}, but must be a number of at least 0.`);
    }
    this.#nextRate = rate;
    inTurn(() => {
      this.#stepper.writeScalar(LEARNING_RATE, rate);
      if (this.#nextRate === rate) this.#nextRate = undefined;
    });
  }

  /** The names of the classes, in the order of their numbers. `save` and `export` keep them. */
  get labels(): string[] | null {
    return this.#labels && [...this.#labels];
  }

  set labels(names: readonly string[] | null) {
    const target = this.#stepper.file.manifest.targets.find(({ kind }) => kind !== "values");
    if (names !== null) {
      if (!target) throw new InputError("Labels name classes, but the loss compares numbers.");
      const count = Array.isArray(names) ? new Set(names.map((name) => String(name).trim())).size : 0;
      if (count !== names.length || count < 2 || count > (target.classes ?? count)) {
        throw new InputError(`labels must be an array of 2 to ${target.classes ?? "any number of"} different names.`);
      }
    }
    this.#labels = names?.map(String) ?? null;
  }

  #refuseDuringFit(): void {
    if (this.#isFitting) throw new InputError("This Trainer is in fit. Wait for it, or stop it with its signal.");
  }

  /** Train on one batch, and give its loss before the update. A bad batch changes nothing. */
  async step(batch: Batch): Promise<number> {
    this.#refuseDuringFit();
    const { manifest } = this.#stepper.file;
    return (await inTurn(() => this.#stepper.step(() => byName(batch, manifest.step.inputs, manifest)))).loss;
  }

  /** Train for `epochs` more epochs; the same call after an interruption trains only for the rest. */
  async fit(data: sources.Data, options: FitOptions = {}): Promise<Row[]> {
    this.#refuseDuringFit();
    checkOptions(options, FIT_OPTIONS);
    const { manifest } = this.#stepper.file;
    const { shuffle = true, drop_last = false, validation, signal, on_step, on_epoch } = options;
    const [epochs, batch_size] = [whole("epochs", options.epochs ?? 1, 0), batchSize(options)];
    const metrics = choose(options.metrics ?? [], manifest.targets);
    const measuresData = metrics.length > 0 && validation === undefined;
    const training = sources.open(data, manifest, { batch_size, shuffle, drop_last }, epochs * (measuresData ? 2 : 1));
    const inOrder = (rows: sources.Data, prefix: string) => {
      return { prefix, source: sources.open(rows, manifest, { batch_size, shuffle: false, drop_last: false }, epochs) };
    };
    const measured = measuresData
      ? inOrder(data, "")
      : validation === undefined
        ? undefined
        : inOrder(validation, "val_");
    this.#isFitting = true;
    try {
      await fit(this.#stepper, this.#progress, { training, measured, metrics, epochs, signal, on_step, on_epoch });
    } finally {
      this.#isFitting = false;
    }
    return this.history;
  }

  /** The loss and metrics over all of `data`, in inference mode. */
  async evaluate(data: sources.Data, options: EvaluateOptions = {}): Promise<Record<string, number>> {
    checkOptions(options, EVALUATE_OPTIONS);
    const { manifest } = this.#stepper.file;
    const source = sources.open(
      data,
      manifest,
      { batch_size: batchSize(options), shuffle: false, drop_last: false },
      1,
    );
    return evaluate(this.#stepper, source, choose(options.metrics ?? [], manifest.targets));
  }

  /** The model's outputs by name, in inference mode. */
  async predict(batch: Batch): Promise<Record<string, Tensor>> {
    const { manifest } = this.#stepper.file;
    const { inputs } = manifest.prediction;
    const feeds = checked(byName(batch, inputs, manifest), inputs, manifest);
    return withoutPrefix(OUTPUT, Object.entries(await inTurn(() => this.#stepper.run("prediction", feeds))));
  }

  /** Copies of the initializers that training changes, running statistics and adapters included. */
  weights(): Promise<Record<string, Tensor>> {
    return inTurn(async () => {
      const held = [...(await this.#stepper.read((name) => name.startsWith(WEIGHT)))];
      const copy = ([name, { type, dims, data }]: (typeof held)[0]): [string, Tensor] => {
        return [name, this.#stepper.tensor(fromBytes(type, dims, bytesOf(data)))];
      };
      return withoutPrefix(WEIGHT, held.map(copy));
    });
  }

  /** The model with its new weights, in inference mode, as an `.onnx` file. */
  export(): Promise<Uint8Array<ArrayBuffer>> {
    const stepper = this.#stepper;
    return inTurn(async () => stepper.file.export(await stepper.read((name) => name.startsWith(WEIGHT)), this.#labels));
  }

  /** The weights, the optimiser's state and where `fit` is, as a safetensors file. */
  save(): Promise<Uint8Array<ArrayBuffer>> {
    return inTurn(async () => {
      return exchange.save({ tensors: await this.#stepper.read(), progress: this.#progress, labels: this.#labels });
    });
  }

  /**
   * Go on from what `save` gave, or from a safetensors file of Python's `Trainer.state()`.
   * If it holds only the `weight/` entries, the optimiser keeps its own state. A bad one changes nothing.
   */
  async load_state(bytes: Uint8Array | ArrayBuffer): Promise<void> {
    this.#refuseDuringFit();
    const saved = exchange.load(viewOf(bytes, "The state"), this.#stepper.file.manifest.state);
    await inTurn(() => {
      this.#stepper.write(saved.tensors);
      this.#progress = saved.progress ?? this.#progress;
      this.#labels = saved.labels ?? this.#labels;
    });
  }

  /** Free the sessions and the state. No garbage collector does that for WebAssembly or a GPU. */
  release(): Promise<void> {
    return inTurn(() => this.#stepper.release());
  }
}

function batchSize({ batch_size = 32 }: EvaluateOptions): number {
  return whole("batch_size", batch_size, 1);
}

function withoutPrefix(prefix: string, entries: [string, Tensor][]): Record<string, Tensor> {
  const chosen = entries.filter(([name]) => name.startsWith(prefix));
  return Object.fromEntries(chosen.map(([name, tensor]) => [name.slice(prefix.length), tensor]));
}
