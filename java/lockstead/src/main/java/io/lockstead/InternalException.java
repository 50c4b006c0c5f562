package io.lockstead;

/** The store failed in an unknown way. A write may have been applied: read before you retry. */
public final class InternalException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public InternalException(String message) {
    super(message);
  }
}
