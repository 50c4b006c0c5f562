package io.lockstead;

/** The functions of the Rust library, whose side is {@code crates/lockstead-jni}. */
final class Native {
  private Native() {}

  /** Returns the reply, or null if that will come from {@link #nextReply}. */
  static native byte[] start(long call, byte[] request, boolean mayRunHere);

  /** Stops a call. Its reply still comes, and says whether it had ended first. */
  static native void cancel(long call);

  /** Blocks, and returns a call's id followed by its reply. */
  static native byte[] nextReply();

  /** Blocks, and returns a line of JSON. */
  static native byte[] nextLogLine();
}
