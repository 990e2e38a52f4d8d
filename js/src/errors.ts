/** The base of the errors that this package raises. The package exports it as `Error`, as Python's does. */
export class OrtOpsError extends Error {
  override name = "Error";
}

/** The step file cannot be used. */
export class ModelError extends OrtOpsError {
  override name = "ModelError";
}

/** A batch, a state or an argument is wrong. Nothing has changed. */
export class InputError extends OrtOpsError {
  override name = "InputError";
}

/** ONNX Runtime cannot run the step here. */
export class BackendError extends OrtOpsError {
  override name = "BackendError";
}

export function causeOf(error: unknown): string {
  return (error instanceof Error ? error.message : String(error)).trim().replace(/\.$/, "");
}

export function quoted(names: readonly string[]): string {
  return names.map((name) => `'${name}'`).join(", ");
}

export function whole(name: string, given: number, least: number): number {
  if (!Number.isInteger(given) || given < least) {
    throw new InputError(`${name} is ${given}, but must be a whole number of at least ${least}.`);
  }
  return given;
}

export function checkOptions(given: object, known: readonly string[]): void {
  const unknown = Object.keys(given).find((name) => !known.includes(name));
  if (unknown !== undefined) throw new InputError(`There is no option '${unknown}'. Choose from ${quoted(known)}.`);
}
