package io.lockstead;

import java.util.Objects;

/** Names one grant of one lock. It is no secret, and it keeps nothing held. */
public final class Fence {
  /** A lease's handle, or text. */
  final Object reference;

  Fence(Object reference) {
    this.reference = reference;
  }

  /** The fence that another process gave as text, such as {@code $LOCKSTEAD_FENCE}. */
  public static Fence parse(String text) {
    return new Fence(new Fence(Objects.requireNonNull(text)).text());
  }

  /** Text for another process. Asking for it makes the lock pass on by a durable write. */
  public String text() {
    return Calls.run(new Request("FenceText").with("fence", reference)).next(String.class);
  }

  /** Not its {@link #text}, which a log line should not pay for. */
  @Override
  public String toString() {
    return "Fence";
  }
}
