/** Which builds and settings of ONNX Runtime can train. */

import type { InferenceSession } from "onnxruntime-common";
import { BackendError, causeOf, InputError } from "./errors.js";
import { scatterModel } from "./onnx.js";

/** The module onnxruntime-web or onnxruntime-node. */
export type Runtime = Pick<typeof import("onnxruntime-common"), "InferenceSession" | "Tensor" | "env">;
export type SessionOptions = InferenceSession.SessionOptions;

export function checkRuntime(ort: Runtime, options: SessionOptions): void {
  if (!ort?.InferenceSession) {
    throw new InputError("The first argument must be the module onnxruntime-web or onnxruntime-node.");
  }
  if (ort.env.wasm?.proxy) {
    throw new BackendError("ort.env.wasm.proxy takes the state away from the Trainer. Train in your own worker.");
  }
  if (options.enableGraphCapture) {
    throw new BackendError("enableGraphCapture needs fixed buffers, but each step makes new ones. Leave it out.");
  }
}

/** In a browser. onnxruntime-node has WebGPU too, but cannot read back a tensor that it left there. */
export function usesWebGpu(ort: Runtime, options: SessionOptions): boolean {
  const names = (options.executionProviders ?? []).map((each) => (typeof each === "string" ? each : each.name));
  return names.includes("webgpu") && !ort.env.versions.node;
}

/**
 * Plain onnxruntime-web has older WebGPU kernels, which give wrong gradients without a word.
 * Nothing names the build, but only the newer kernels have ScatterElements.
 */
export async function refuseOldKernels(ort: Runtime, { executionProviders = [] }: SessionOptions): Promise<void> {
  const options = { executionProviders, logSeverityLevel: 4, extra: { session: { disable_cpu_ep_fallback: "1" } } };
  const session = await ort.InferenceSession.create(scatterModel(), options as SessionOptions).catch((cause) => {
    const found = /CPU EP/.test(causeOf(cause)) ? "this build lacks the WebGPU kernels that can train" : causeOf(cause);
    const remedy =
      'Import "onnxruntime-web/webgpu" 1.31 or newer in a browser that has WebGPU, or choose "wasm" alone.';
    throw new BackendError(`WebGPU cannot be used: ${found}. ${remedy}`, { cause });
  });
  await session.release();
}
