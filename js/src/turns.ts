/** onnxruntime-web runs one session at a time, and a step needs the state that the one before it left. */

let latest: Promise<unknown> = Promise.resolve();

/** Runs the task once all earlier ones are over. */
export function inTurn<T>(task: () => T | Promise<T>): Promise<T> {
  const result = latest.then(task);
  latest = result.then(
    () => undefined,
    () => undefined,
  );
  return result;
}
