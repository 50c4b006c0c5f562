package io.lockstead;

/** The credentials are wrong or lack a permission, or the store is a replica. */
public final class DeniedException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public DeniedException(String message) {
    super(message);
  }
}
