package io.lockstead;

/** One stretch of leading. It renews itself until it is closed. */
public final class Term extends Lease implements AutoCloseable {
  private final Leader leader;
  private final OpenLeases open;

  private Term(Reply won, OpenLeases open) {
    super(won);
    this.open = open;
    this.leader = won.next(Leader.class);
  }

  /** The service is null if the election has no store. */
  static Term of(Reply won, Service service) {
    if (service == null) {
      return new Term(won, null);
    }
    return service.store.openLeases.add(new Term(won, service.store.openLeases));
  }

  /** This leader, as observers see it. */
  public Leader leader() {
    return leader;
  }

  /** Resigns, and hands over at once. A second call does nothing. */
  @Override
  public void close() {
    release(open);
  }

  @Override
  public String toString() {
    return "Term(" + leader + ")";
  }
}
