/** Tensors on the host, whichever runtime they came from. */

import { InputError } from "./errors.js";

export const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};
export type Type = keyof typeof ARRAYS;
export type Numbers = InstanceType<(typeof ARRAYS)[Type]>;

export interface HostTensor {
  type: Type;
  dims: readonly number[];
  data: Numbers;
}

export function sizeOf(dims: readonly number[]): number {
  return dims.reduce((product, size) => product * size, 1);
}

export function show(dims: readonly (number | string)[]): string {
  return `[${dims.join(", ")}]`;
}

export function bytesOf(data: ArrayBufferView): Uint8Array {
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

/** A copy, since the bytes may not be aligned. */
export function fromBytes(type: Type, dims: readonly number[], bytes?: Uint8Array): HostTensor {
  const data = new ARRAYS[type](sizeOf(dims));
  if (bytes) bytesOf(data).set(bytes);
  return { type, dims, data };
}

export function viewOf(given: Uint8Array | ArrayBuffer, what: string): Uint8Array {
  if (ArrayBuffer.isView(given)) return bytesOf(given);
  if (Object.prototype.toString.call(given) === "[object ArrayBuffer]") return new Uint8Array(given);
  throw new InputError(`${what} must be bytes, as a Uint8Array or an ArrayBuffer. Read or fetch the file first.`);
}

/** The tensor in another type, unless that would change what it says. */
export function converted(tensor: HostTensor, type: Type, name: string): HostTensor {
  if (tensor.type === type) return tensor;
  const data = new ARRAYS[type](tensor.data.length);
  const [isFloat, isBig] = [type.startsWith("float"), type.endsWith("int64")];
  for (let index = 0; index < data.length; index++) {
    const found = tensor.data[index] ?? 0;
    const number = Number(found);
    data[index] = isBig ? BigInt(Number.isInteger(number) ? found : 0) : type === "bool" ? Number(number > 0) : number;
    const kept = Number(data[index]);
    if (isFloat ? Number.isFinite(number) && !Number.isFinite(kept) : kept !== number) {
      throw new InputError(`${name}[${index}] is ${found}, which the step's ${type} cannot hold.`);
    }
  }
  return { type, dims: tensor.dims, data };
}

export function takeRows(tensor: HostTensor, rows: ArrayLike<number>): HostTensor {
  const taken = fromBytes(tensor.type, [rows.length, ...tensor.dims.slice(1)]);
  const [from, to] = [bytesOf(tensor.data), bytesOf(taken.data)];
  const width = to.length / rows.length;
  Array.from(rows).forEach((row, index) => {
    to.set(from.subarray(row * width, (row + 1) * width), index * width);
  });
  return taken;
}

export function joined(parts: readonly Uint8Array[]): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(parts.reduce((total, part) => total + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    bytes.set(part, offset);
    offset += part.length;
  }
  return bytes;
}
