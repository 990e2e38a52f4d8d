export type { Batch } from "./batches.js";
export type { Data } from "./data.js";
export { BackendError, InputError, ModelError, OrtOpsError as Error } from "./errors.js";
export { type EvaluateOptions, type FitOptions, Trainer } from "./trainer.js";
