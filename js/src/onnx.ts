/** The few fields of ONNX's messages that a step file needs. Bytes that follow a message merge into it. */

import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { bytesOf, type HostTensor, joined } from "./arrays.js";

export const MODEL = { irVersion: 1, graph: 7, opset: 8, metadata: 14, trainingInfo: 20 };
export const TRAINING_INFO = { initialization: 1, algorithm: 2 };
const OPSET = { version: 2 };
const GRAPH = { node: 1, initializer: 5, input: 11, output: 12 };
const NODE = { input: 1, output: 2, opType: 4 };
const VALUE = { name: 1, type: 2 };
const TYPE = { tensor: 1, element: 1 };
const TENSOR = { dims: 1, dataType: 2, name: 8, rawData: 9 };
const ENTRY = { key: 1, value: 2 };
const [FLOAT, INT32] = [1, 6];

interface Field {
  number: number;
  /** With its tag and length. */
  whole: Uint8Array;
  content: Uint8Array;
}

export function fieldsOf(message: Uint8Array): Field[] {
  const [reader, fields] = [new BinaryReader(message), [] as Field[]];
  while (reader.pos < reader.len) {
    const start = reader.pos;
    const [number, type] = reader.tag();
    const content = type === WireType.LengthDelimited ? reader.bytes() : reader.skip(type);
    fields.push({ number, content, whole: message.subarray(start, reader.pos) });
  }
  return fields;
}

export function contents(message: Uint8Array, number: number): Uint8Array[] {
  return fieldsOf(message).flatMap((field) => (field.number === number ? [field.content] : []));
}

function text(message: Uint8Array, number: number): string {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(contents(message, number)[0]);
}

export function metadataOf(model: Uint8Array): Map<string, string> {
  return new Map(contents(model, MODEL.metadata).map((entry) => [text(entry, ENTRY.key), text(entry, ENTRY.value)]));
}

/** Each TensorProto, by name. */
export function initializersOf(graphs: Uint8Array[]): Map<string, Uint8Array> {
  const tensors = graphs.flatMap((graph) => contents(graph, GRAPH.initializer));
  return new Map(tensors.map((tensor) => [text(tensor, TENSOR.name), tensor]));
}

export function rawData(tensor: Uint8Array): Uint8Array {
  return contents(tensor, TENSOR.rawData)[0] ?? new Uint8Array();
}

/** A field whose content is these parts. They are not copied, as they may be large. */
function nested(number: number, parts: Uint8Array[]): Uint8Array[] {
  const length = parts.reduce((total, part) => total + part.length, 0);
  return [new BinaryWriter().tag(number, WireType.LengthDelimited).uint32(length).finish(), ...parts];
}

function textField(number: number, value: string): Uint8Array {
  return new BinaryWriter().tag(number, WireType.LengthDelimited).string(value).finish();
}

export function floatTensor(name: string, tensor: HostTensor): Uint8Array[] {
  const writer = new BinaryWriter();
  for (const size of tensor.dims) writer.tag(TENSOR.dims, WireType.Varint).int64(size);
  writer.tag(TENSOR.dataType, WireType.Varint).int32(FLOAT);
  return [writer.finish(), textField(TENSOR.name, name), ...nested(TENSOR.rawData, [bytesOf(tensor.data)])];
}

/** The model with more initializers, each given in parts, and more metadata. */
export function completed(
  model: Uint8Array,
  tensors: Uint8Array[][],
  metadata: Record<string, string> = {},
): Uint8Array<ArrayBuffer> {
  const graph = [...contents(model, MODEL.graph), ...tensors.flatMap((parts) => nested(GRAPH.initializer, parts))];
  return joined([
    ...fieldsOf(model).flatMap((field) => (field.number === MODEL.graph ? nested(MODEL.graph, graph) : [field.whole])),
    ...Object.entries(metadata).flatMap(([key, value]) =>
      nested(MODEL.metadata, [textField(ENTRY.key, key), textField(ENTRY.value, value)]),
    ),
  ]);
}

/** A model of one ScatterElements node. */
export function scatterModel(): Uint8Array {
  const whole = (number: number, value: number) =>
    new BinaryWriter().tag(number, WireType.Varint).int32(value).finish();
  const declared = (number: number, name: string, type: number) =>
    nested(number, [
      textField(VALUE.name, name),
      ...nested(VALUE.type, nested(TYPE.tensor, [whole(TYPE.element, type)])),
    ]);
  const inputs = ["data", "indices", "data"].map((name) => textField(NODE.input, name));
  const graph = [
    ...nested(GRAPH.node, [...inputs, textField(NODE.output, "output"), textField(NODE.opType, "ScatterElements")]),
    ...declared(GRAPH.input, "data", FLOAT),
    ...declared(GRAPH.input, "indices", INT32),
    ...declared(GRAPH.output, "output", FLOAT),
  ];
  return joined([
    whole(MODEL.irVersion, 8),
    ...nested(MODEL.opset, [whole(OPSET.version, 18)]),
    ...nested(MODEL.graph, graph),
  ]);
}
