/** Runs a step file's graphs, and owns the tensors of its state. */

import type { InferenceSession, Tensor } from "onnxruntime-common";
import { fromBytes, type HostTensor, show, sizeOf } from "./arrays.js";
import { checked, type Feeds, rowCount } from "./batches.js";
import { BackendError, causeOf, InputError } from "./errors.js";
import { type Runtime, refuseOldKernels, type SessionOptions, usesWebGpu } from "./runtime.js";
import { explain } from "./status.js";
import { type GraphName, NEXT, type StepFile } from "./step-file.js";

type Results = Record<string, Tensor>;

export const [STEP, LEARNING_RATE] = ["state/step", "state/learning_rate"];
const FAILED_NODE = /running (\w+) node\. Name:'(.*?)' Status Message: (?!Non-zero)(.*)/s;

function explained(failure: string, feeds: Feeds): Error {
  const shapes = `The batch has ${[...feeds].map(([name, { dims }]) => `${name} ${show(dims)}`).join(", ")}`;
  if (/out of memory|allocat|bad_alloc/i.test(failure)) {
    return new InputError(`Memory ran out (${failure}). ${shapes}. Use smaller batches, or freeze more weights.`);
  }
  const [, type, name, message] = FAILED_NODE.exec(failure) ?? [];
  if (message === undefined) return new BackendError(`ONNX Runtime failed: ${failure}. ${shapes}.`);
  return new InputError(`${type} '${name}': ${causeOf(message)}. ${shapes}.`);
}

export class Stepper {
  private readonly sessions = new Map<GraphName, InferenceSession>();
  private readonly state = new Map<string, Tensor>();
  /** Copies of two of the state's numbers, which may be on a GPU. */
  steps = 0;
  lr = 0;
  private isReleased = false;

  constructor(
    readonly ort: Runtime,
    readonly file: StepFile,
    private readonly options: SessionOptions,
  ) {}

  async session(name: GraphName): Promise<InferenceSession> {
    this.refuseIfReleased();
    let session = this.sessions.get(name);
    if (session) return session;
    const onGpu = usesWebGpu(this.ort, this.options);
    if (onGpu && name === "step") await refuseOldKernels(this.ort, this.options);
    const staying = onGpu && name === "step" ? this.file.manifest.state.filter(({ shape }) => sizeOf(shape)) : [];
    const options: SessionOptions = { logSeverityLevel: 4, ...this.options };
    delete options.preferredOutputLocation;
    if (staying.length) {
      options.preferredOutputLocation = Object.fromEntries(staying.map((slot) => [NEXT + slot.name, "gpu-buffer"]));
    }
    try {
      session = await this.ort.InferenceSession.create(this.file.model(name), options);
    } catch (error) {
      throw new BackendError(`ONNX Runtime cannot open the ${name}: ${causeOf(error)}.`, { cause: error });
    }
    this.sessions.set(name, session);
    return session;
  }

  tensor({ type, data, dims }: HostTensor): Tensor {
    return new this.ort.Tensor(type, data as Tensor.DataType & never, dims);
  }

  has(name: string): boolean {
    return this.state.has(name);
  }

  private hold(name: string, tensor: Tensor): void {
    this.state.get(name)?.dispose();
    this.state.set(name, tensor);
  }

  write(tensors: Map<string, HostTensor>): void {
    for (const [name, tensor] of tensors) this.hold(name, this.tensor(tensor));
    this.steps = Number(tensors.get(STEP)?.data[0] ?? this.steps);
    this.lr = Number(Number(tensors.get(LEARNING_RATE)?.data[0] ?? this.lr).toPrecision(7));
  }

  writeScalar(name: string, number: number): void {
    const tensor = fromBytes(name === LEARNING_RATE ? "float32" : "int32", []);
    tensor.data[0] = number;
    this.write(new Map([[name, tensor]]));
  }

  /** What is read from a GPU goes back there with the next step. */
  async read(isWanted: (name: string) => boolean = () => true): Promise<Map<string, HostTensor>> {
    this.refuseIfReleased();
    const tensors = new Map<string, HostTensor>();
    for (const [name, tensor] of this.state) {
      if (!isWanted(name)) continue;
      tensors.set(name, { type: tensor.type, dims: tensor.dims, data: await tensor.getData(true) } as HostTensor);
    }
    return tensors;
  }

  /** One number of the state; undefined if this step has no such. */
  async scalar(name: string): Promise<number | undefined> {
    const tensor = (await this.read((each) => each === name)).get(name);
    return tensor && Number(tensor.data[0]);
  }

  /** The caller owns the results. A bad status is raised. */
  async run(name: GraphName, feeds: Feeds): Promise<Results> {
    const [session, { manifest }] = [await this.session(name), this.file];
    const inputs = session.inputNames.map((input) => {
      const fed = feeds.get(input);
      return [input, fed ? this.tensor(fed) : this.state.get(input)];
    });
    let results: Results;
    try {
      results = await session.run(Object.fromEntries(inputs));
    } catch (error) {
      throw explained(causeOf(error), feeds);
    }
    const fault = explain(results.status?.data as Float32Array, manifest[name].messages, manifest.trained);
    if (fault === undefined) return results;
    for (const tensor of Object.values(results)) tensor.dispose();
    throw new InputError(fault);
  }

  /** Takes the next state over, and gives the loss. */
  async advance(feeds: Feeds): Promise<number> {
    const results = await this.run("step", feeds);
    for (const name of [...this.state.keys()]) this.hold(name, results[NEXT + name] as Tensor);
    return Number(results.loss?.data[0]);
  }

  fitting(feeds: Feeds): Feeds {
    return checked(feeds, this.file.manifest.step.inputs, this.file.manifest);
  }

  /** `feeds` is called here, so that its errors name the step too. */
  async step(feeds: () => Feeds): Promise<{ loss: number; rows: number; feeds: Feeds }> {
    try {
      const fitting = this.fitting(feeds());
      const rows = rowCount(fitting);
      const loss = rows ? await this.advance(fitting) : 0;
      this.steps += Number(rows > 0);
      return { loss, rows, feeds: fitting };
    } catch (error) {
      throw error instanceof InputError ? new InputError(`Step ${this.steps + 1}: ${error.message}`) : error;
    }
  }

  private refuseIfReleased(): void {
    if (this.isReleased) throw new InputError("This Trainer was released. Open another.");
  }

  async release(): Promise<void> {
    this.isReleased = true;
    for (const tensor of this.state.values()) tensor.dispose();
    for (const session of this.sessions.values()) await session.release();
    this.state.clear();
    this.sessions.clear();
  }
}
