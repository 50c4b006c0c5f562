package io.lockstead;

/** The thread was interrupted while it waited. It got nothing, and is still interrupted. */
public final class WaitInterruptedException extends LocksteadException {
  private static final long serialVersionUID = 1;

  WaitInterruptedException() {
    this("the thread was interrupted while it waited");
  }

  WaitInterruptedException(String message) {
    super(message);
  }
}
