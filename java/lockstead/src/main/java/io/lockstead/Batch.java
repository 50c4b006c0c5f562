package io.lockstead;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/**
 * Writes to one service's documents that are applied together or not at all. The fences of all its
 * collections hold for the whole batch. It is for one thread.
 */
public final class Batch {
  private final Service service;
  private final Set<Object> fences = new LinkedHashSet<>();
  private final List<Object> writes = new ArrayList<>();

  Batch(Service service) {
    this.service = service;
  }

  /** Makes the whole batch depend on a lock. */
  public Batch fenced(Lease lease) {
    fences.add(lease.fence().reference);
    return this;
  }

  /** Adds an {@linkplain Documents#insert insert}. */
  public Batch insert(Documents collection, Object key, Object document) {
    return add("Insert", collection, collection.place(key), collection.document(document));
  }

  /** Adds an {@linkplain Documents#upsert upsert}. */
  public Batch upsert(Documents collection, Object key, Object document) {
    return add("Upsert", collection, collection.place(key), collection.document(document));
  }

  /** Adds a {@linkplain Documents#replace replacement}. */
  public Batch replace(Documents collection, Object key, Object document, String revision) {
    Object place = collection.place(key);
    Objects.requireNonNull(revision, "revision");
    return add("Replace", collection, place, collection.document(document), revision);
  }

  /** Adds the deletion of a document, if it exists. */
  public Batch delete(Documents collection, Object key) {
    return add("Delete", collection, collection.place(key), null);
  }

  /** Adds the deletion of a document that must still be at this revision. */
  public Batch delete(Documents collection, Object key, String revision) {
    Objects.requireNonNull(revision, "revision");
    return add("Delete", collection, collection.place(key), revision);
  }

  /** Applies the writes, and returns the new revisions of all but the deletions, in order. */
  public List<String> commit() {
    Reply reply =
        Calls.run(service.request("Commit").with("fences", fences).with("writes", writes));
    List<String> revisions = new ArrayList<>();
    while (reply.hasNext()) {
      revisions.add(reply.next(String.class));
    }
    return revisions;
  }

  private Batch add(String kind, Documents collection, Object... arguments) {
    collection.checkIn(service);
    fences.addAll(collection.fences);
    writes.add(Map.of(kind, Arrays.asList(arguments)));
    return this;
  }
}
