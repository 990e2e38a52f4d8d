// Trains from a step file for other runtimes with ONNX Runtime's Java binding, which Android has too.
//
//   java -cp onnxruntime.jar Train.java STEP.onnx STEPS STATE.safetensors NAME=2x3=FILE ...
//
// Each FILE holds one input of the batch, as float32 or int32 numbers. Prints each step's loss, and
// saves the state for Trainer.load_state.
import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.TensorInfo;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.StringJoiner;
import java.util.TreeMap;

public final class Train {
  // Field numbers of ONNX's ModelProto and TrainingInfoProto.
  private static final int GRAPH = 7, TRAINING_INFO = 20, INITIALIZATION = 1;
  private static final int HAS_LENGTH = 2;

  private static long varint(ByteBuffer bytes) {
    long value = 0;
    for (int shift = 0;; shift += 7) {
      byte next = bytes.get();
      value |= (long) (next & 127) << shift;
      if (next >= 0)
        return value;
    }
  }

  /** The model whose graph is the file's training_info.initialization. It gives the first state. */
  private static byte[] firstStateModel(byte[] file) {
    ByteArrayOutputStream model = new ByteArrayOutputStream();
    for (ByteBuffer bytes = ByteBuffer.wrap(file); bytes.hasRemaining();) {
      int start = bytes.position();
      long tag = varint(bytes), length = varint(bytes);
      int end = bytes.position() + ((tag & 7) == HAS_LENGTH ? (int) length : 0);
      if (tag >> 3 == TRAINING_INFO && varint(bytes) >> 3 == INITIALIZATION) {
        int from = bytes.position(), size = (int) varint(bytes);
        model.write(GRAPH << 3 | HAS_LENGTH);
        model.write(file, from, bytes.position() + size - from);
      } else if (tag >> 3 != GRAPH) {
        model.write(file, start, end - start);
      }
      bytes.position(end);
    }
    return model.toByteArray();
  }

  private static String quoted(String text) {
    StringBuilder json = new StringBuilder("\"");
    text.chars().forEach(unit -> json.append(String.format("\\u%04x", unit)));
    return json + "\"";
  }

  private static void save(Map<String, OnnxTensor> state, Path path) throws IOException {
    StringJoiner header = new StringJoiner(",", "{", "}");
    long end = 0;
    for (Map.Entry<String, OnnxTensor> entry : state.entrySet()) {
      TensorInfo info = entry.getValue().getInfo();
      String type = info.type == OnnxJavaType.FLOAT ? "F32" : "I32";
      long[] offsets = {end, end += 4 * info.getNumElements()};
      header.add(quoted(entry.getKey()) + ":{\"dtype\":\"" + type + "\",\"shape\":" + Arrays.toString(info.getShape())
          + ",\"data_offsets\":" + Arrays.toString(offsets) + "}");
    }
    byte[] text = header.toString().getBytes(StandardCharsets.UTF_8);
    try (OutputStream file = Files.newOutputStream(path)) {
      file.write(ByteBuffer.allocate(8).order(ByteOrder.LITTLE_ENDIAN).putLong(text.length).array());
      file.write(text);
      for (OnnxTensor tensor : state.values()) file.write(tensor.getByteBuffer().array());
    }
  }

  public static void main(String[] arguments) throws IOException, OrtException {
    OrtEnvironment runtime = OrtEnvironment.getEnvironment();
    byte[] file = Files.readAllBytes(Path.of(arguments[0]));
    OrtSession step = runtime.createSession(file);
    Map<String, OnnxTensor> feeds = new HashMap<>(), state = new TreeMap<>();
    for (String argument : Arrays.copyOfRange(arguments, 3, arguments.length)) {
      String[] parts = argument.split("=", 3);
      long[] shape = Arrays.stream(parts[1].split("x")).mapToLong(Long::parseLong).toArray();
      byte[] given = Files.readAllBytes(Path.of(parts[2]));
      ByteBuffer bytes = ByteBuffer.allocateDirect(given.length).put(given).rewind();
      OnnxJavaType type = ((TensorInfo) step.getInputInfo().get(parts[0]).getInfo()).type;
      feeds.put(parts[0], OnnxTensor.createTensor(runtime, bytes, shape, type));
    }

    // A result owns its tensors, so it stays open until the next one has taken its place.
    OrtSession.Result owner = runtime.createSession(firstStateModel(file)).run(Map.of());
    owner.forEach(entry -> state.put(entry.getKey(), (OnnxTensor) entry.getValue()));
    for (int count = Integer.parseInt(arguments[1]); count > 0; count--) {
      feeds.putAll(state);
      OrtSession.Result result = step.run(feeds);
      float[] status = (float[]) result.get("status").orElseThrow().getValue();
      if (status[0] != 0)
        throw new IllegalArgumentException("status " + Arrays.toString(status));
      System.out.println(result.get("loss").orElseThrow().getValue());
      state.replaceAll((name, old) -> (OnnxTensor) result.get("next/" + name).orElseThrow());
      owner.close();
      owner = result;
    }
    save(state, Path.of(arguments[2]));
  }
}
