package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Arrays;

/** The JSON values that a call has given, to be read in order by one thread. */
final class Reply {
  private static final byte SUCCEEDED = '+';
  private static final byte CANCELLED = 'x';

  private final byte[] bytes;
  private final byte ending;
  private int position;

  Reply(byte[] bytes, int start) {
    this.bytes = bytes;
    this.ending = bytes[start];
    this.position = start + 1;
  }

  boolean wasCancelled() {
    return ending == CANCELLED;
  }

  /** Throws if the call failed. */
  Reply check() {
    if (ending == SUCCEEDED) {
      return this;
    }
    JsonNode failure = next(JsonNode.class);
    throw LocksteadException.of(failure.get("kind").asText(), failure.get("message").asText());
  }

  boolean hasNext() {
    return position < bytes.length;
  }

  /** The next value, which is one of Lockstead's own. */
  <T> T next(Class<T> type) {
    return Json.PLAIN.read(nextText(), type);
  }

  /** The next value's JSON. */
  byte[] nextText() {
    int start = position;
    while (bytes[position] != '\n') {
      position++;
    }
    return Arrays.copyOfRange(bytes, start, position++);
  }
}
