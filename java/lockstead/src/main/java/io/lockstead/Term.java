package io.lockstead;

/** One stretch of leading. It renews itself until it is closed. */
public final class Term extends Lease implements AutoCloseable {
  private final Leader leader;

  Term(Reply won) {
    super(won);
    this.leader = won.next(Leader.class);
  }

  /** This leader, as observers see it. */
  public Leader leader() {
    return leader;
  }

  /** Resigns, and hands over at once. A second call does nothing. */
  @Override
  public void close() {
    release();
  }

  @Override
  public String toString() {
    return "Term(" + leader + ")";
  }
}
