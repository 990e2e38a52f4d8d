/** The loop of `fit`. */

import type { Feeds } from "./batches.js";
import type { Source } from "./data.js";
import { InputError } from "./errors.js";
import { type Chosen, evaluate } from "./metrics.js";
import type { Stepper } from "./stepper.js";
import { inTurn } from "./turns.js";

const [ACCUMULATED, SCHEDULE_STEPS] = ["state/accumulated", "state/schedule_steps"];
const LONGEST_STRETCH_MS = 100;

/** `epoch`, `step`, `loss`, and the metrics; those on the validation data start with `val_`. */
export type Row = Record<string, number>;

/** Where `fit` is. */
export class Progress {
  /** How many are finished, over all calls. */
  epoch = 0;
  /** By the call that is unfinished, and where that call ends. */
  epochs_asked: number | null = null;
  last_epoch = 0;
  /** How many of this epoch are used up, and what decides them. */
  batch = 0;
  order = "";
  loss_sum = 0;
  rows = 0;
  history: Row[] = [];
}

export interface Plan {
  training: Source;
  /** What the metrics are taken on, and the start of their names. */
  measured: { source: Source; prefix: string } | undefined;
  metrics: Chosen;
  epochs: number;
  signal: AbortSignal | undefined;
  on_step: ((loss: number, steps: number) => unknown) | undefined;
  on_epoch: ((row: Row) => unknown) | undefined;
}

function restartEpoch(progress: Progress): void {
  Object.assign(progress, { batch: 0, loss_sum: 0, rows: 0 });
}

async function begin(stepper: Stepper, progress: Progress, { training, epochs }: Plan): Promise<void> {
  if (progress.order !== training.order) restartEpoch(progress);
  progress.order = training.order;
  if ((await stepper.scalar(SCHEDULE_STEPS)) === 0) {
    const batches = (training.count ?? 0) * epochs;
    stepper.writeScalar(SCHEDULE_STEPS, Math.ceil(batches / stepper.file.manifest.batches_per_update));
  }
  if (progress.epochs_asked !== epochs) progress.last_epoch = progress.epoch + epochs;
  progress.epochs_asked = epochs;
}

/** The step needs feeds to run, but these count for nothing. */
async function applyAccumulated(stepper: Stepper, feeds: Feeds): Promise<void> {
  const waiting = await stepper.scalar(ACCUMULATED);
  if (!waiting) return;
  stepper.writeScalar(ACCUMULATED, stepper.file.manifest.batches_per_update);
  try {
    await stepper.advance(feeds);
  } catch (error) {
    stepper.writeScalar(ACCUMULATED, waiting);
    throw error;
  }
}

async function train(stepper: Stepper, progress: Progress, plan: Plan): Promise<void> {
  let [seen, since] = [0, performance.now()];
  let latest: (() => Feeds) | undefined;
  for await (const batch of plan.training.batches(progress.epoch)) {
    if (seen++ < progress.batch) {
      latest = batch;
      continue;
    }
    if (performance.now() - since > LONGEST_STRETCH_MS) {
      await new Promise((resolve) => setTimeout(resolve)); // or a worker would never see a message to stop
      since = performance.now();
    }
    plan.signal?.throwIfAborted();
    const { loss, rows, feeds } = await inTurn(async () => {
      progress.batch++; // a batch that fails is used up too, so that fit can go on after it
      const done = await stepper.step(batch).catch((error) => {
        const where = `That was batch ${progress.batch} of epoch ${progress.epoch + 1}; it changed nothing.`;
        throw error instanceof InputError ? new InputError(`${error.message}\n${where}`) : error;
      });
      progress.loss_sum += done.loss * done.rows;
      progress.rows += done.rows;
      return done;
    });
    if (!rows) continue;
    latest = () => feeds;
    await plan.on_step?.(loss, stepper.steps);
  }
  if (!latest) throw new InputError(`The data gave no batch in epoch ${progress.epoch + 1}.`);
  if (progress.epoch + 1 === progress.last_epoch && stepper.has(ACCUMULATED)) {
    await inTurn(() => applyAccumulated(stepper, stepper.fitting(latest())));
  }
}

export async function fit(stepper: Stepper, progress: Progress, plan: Plan): Promise<void> {
  await inTurn(() => begin(stepper, progress, plan));
  while (progress.epoch < progress.last_epoch) {
    await new Promise((resolve) => setTimeout(resolve));
    await train(stepper, progress, plan);
    const row: Row = { epoch: progress.epoch + 1, step: stepper.steps, loss: progress.loss_sum / (progress.rows || 1) };
    if (plan.measured) {
      const { source, prefix } = plan.measured;
      for (const [name, found] of Object.entries(await evaluate(stepper, source, plan.metrics))) {
        row[prefix + name] ??= found;
      }
    }
    progress.history.push(row);
    progress.epoch++;
    restartEpoch(progress);
    if (progress.epoch === progress.last_epoch) progress.epochs_asked = null;
    await plan.on_epoch?.({ ...row });
  }
  progress.epochs_asked = null;
}
