/** The safetensors format: the header's length in 8 bytes, the header as JSON, then the tensors' bytes. */

import { ARRAYS, bytesOf, fromBytes, type HostTensor, joined, sizeOf, type Type } from "./arrays.js";
import { causeOf, InputError } from "./errors.js";

const TYPES = new Map<string, Type>([
  ["F32", "float32"],
  ["F64", "float64"],
  ["I32", "int32"],
  ["I64", "int64"],
]);
const CODES = new Map([...TYPES].map(([code, type]) => [type, code]));
const METADATA = "__metadata__";

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

export interface Saved {
  tensors: Map<string, HostTensor>;
  metadata: Record<string, string>;
}

export function write({ tensors, metadata }: Saved): Uint8Array<ArrayBuffer> {
  const header: Record<string, unknown> = { [METADATA]: metadata };
  let end = 0;
  for (const [name, { type, dims, data }] of tensors) {
    header[name] = { dtype: CODES.get(type), shape: dims, data_offsets: [end, end + data.byteLength] };
    end += data.byteLength;
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const padding = new TextEncoder().encode(" ".repeat(-text.length & 7));
  const length = bytesOf(BigUint64Array.of(BigInt(text.length + padding.length)));
  return joined([length, text, padding, ...[...tensors.values()].map(({ data }) => bytesOf(data))]);
}

export function read(bytes: Uint8Array): Saved {
  try {
    const start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset, bytes.length).getBigUint64(0, true));
    if (start > bytes.length) throw new Error("it ends within its header");
    const { [METADATA]: metadata, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, start)));
    const tensors = new Map<string, HostTensor>();
    for (const [name, { dtype, shape, data_offsets }] of Object.entries<Entry>(entries)) {
      const type = TYPES.get(dtype);
      if (!type) throw new InputError(`The state's '${name}' has type ${dtype}. Save it as float32.`);
      const held = bytes.subarray(start + data_offsets[0], start + data_offsets[1]);
      if (held.length !== sizeOf(shape) * ARRAYS[type].BYTES_PER_ELEMENT) throw new Error(`'${name}' is cut short`);
      tensors.set(name, fromBytes(type, shape, held));
    }
    return { tensors, metadata: metadata ?? {} };
  } catch (error) {
    if (error instanceof InputError) throw error;
    throw new InputError(`The state is not a whole safetensors file (${causeOf(error)}). Save or copy it again.`);
  }
}
