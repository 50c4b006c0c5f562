package io.lockstead;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.Spliterator;
import java.util.Spliterators;
import java.util.function.Consumer;
import java.util.stream.Stream;
import java.util.stream.StreamSupport;

/** A query's rows, which are fetched a chunk at a time. */
final class Rows<T> extends Spliterators.AbstractSpliterator<T> {
  private final Json json;
  private final Class<T> type;
  private final Cleaner.Cleanable cleanable;
  private Reply chunk;

  /** Where the next chunk comes from, or null after the last. */
  private Long cursor;

  Rows(Reply first, Json json, Class<T> type) {
    super(Long.MAX_VALUE, Spliterator.ORDERED);
    this.json = json;
    this.type = type;
    this.chunk = first;
    this.cursor = first.next(Long.class);
    this.cleanable = cursor == null ? () -> {} : Handles.forgetWith(this, cursor);
  }

  Stream<T> stream() {
    return StreamSupport.stream(this, false).onClose(cleanable::clean);
  }

  @Override
  public boolean tryAdvance(Consumer<? super T> action) {
    while (!chunk.hasNext() && cursor != null) {
      try {
        chunk = Calls.runInterruptibly(new Request("NextRows").with("cursor", cursor).deep());
      } catch (WaitInterruptedException interrupted) {
        // The rows of that chunk are gone, so going on would skip them.
        cleanable.clean();
        throw interrupted;
      } finally {
        Reference.reachabilityFence(this);
      }
      cursor = chunk.next(Long.class);
    }
    if (!chunk.hasNext()) {
      return false;
    }
    action.accept(json.read(chunk.nextText(), type));
    return true;
  }
}
