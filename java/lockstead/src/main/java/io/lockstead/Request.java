package io.lockstead;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.databind.util.RawValue;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** One request to the Rust library. Its names are those in {@code request.rs}. */
final class Request {
  private static final JsonFactory FACTORY = new JsonFactory();
  private static final int USUAL_BYTES = 256;

  private final String name;
  private final Map<String, Object> arguments = new HashMap<>();
  private boolean isDeep;

  Request(String name) {
    this.name = name;
  }

  /** Adds null, text, a number, a flag, a duration, raw JSON, or a map or a list of such. */
  Request with(String argument, Object value) {
    arguments.put(argument, value instanceof Duration duration ? nanos(duration) : value);
    return this;
  }

  Request withAll(Map<String, ?> more) {
    more.forEach(this::with);
    return this;
  }

  /** Says that it can take much stack, as a query can, and so must run on the library's threads. */
  Request deep() {
    isDeep = true;
    return this;
  }

  boolean isDeep() {
    return isDeep;
  }

  byte[] encode() {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream(USUAL_BYTES);
    try (JsonGenerator output = FACTORY.createGenerator(bytes)) {
      output.writeStartObject();
      output.writeFieldName(name);
      write(output, arguments);
      output.writeEndObject();
    } catch (IOException impossible) {
      throw new UncheckedIOException(impossible);
    }
    return bytes.toByteArray();
  }

  /** A mapper would look up a serialiser for each value, which costs more than the rest. */
  private static void write(JsonGenerator output, Object value) throws IOException {
    if (value instanceof RawValue json) {
      output.writeRawValue((String) json.rawValue());
    } else if (value instanceof Map<?, ?> fields) {
      output.writeStartObject();
      for (Map.Entry<?, ?> field : fields.entrySet()) {
        output.writeFieldName((String) field.getKey());
        write(output, field.getValue());
      }
      output.writeEndObject();
    } else if (value instanceof Iterable<?> items) {
      output.writeStartArray();
      for (Object item : items) {
        write(output, item);
      }
      output.writeEndArray();
    } else {
      output.writeObject(value);
    }
  }

  /** The conversion saturates, and the library takes the greatest number to mean for ever. */
  private static long nanos(Duration duration) {
    return TimeUnit.NANOSECONDS.convert(duration);
  }
}
