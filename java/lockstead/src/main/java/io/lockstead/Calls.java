package io.lockstead;

import java.nio.ByteBuffer;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Consumer;
import java.util.function.Function;

/** The three ways to send a request, and the thread that passes on the replies. */
final class Calls {
  private static final AtomicLong LAST_ID = new AtomicLong();

  /** The caller or the dispatcher makes a call's entry, whichever comes first. */
  private static final Map<Long, CompletableFuture<Reply>> PENDING = new ConcurrentHashMap<>();

  private static volatile boolean isLoaded;

  private Calls() {}

  /**
   * Waits for the reply, although the thread is interrupted, so that a write's outcome is known.
   */
  static Reply run(Request request) {
    long id = LAST_ID.incrementAndGet();
    Reply quick = start(id, request, true);
    return (quick == null ? pending(id).join() : quick).check();
  }

  /**
   * Waits for the reply, or stops the call if the thread is interrupted. A call that had already
   * succeeded by then is not undone. Either way the thread stays interrupted.
   */
  static Reply runInterruptibly(Request request) {
    if (Thread.currentThread().isInterrupted()) {
      throw new WaitInterruptedException();
    }
    long id = LAST_ID.incrementAndGet();
    Reply quick = start(id, request, true);
    if (quick != null) {
      return quick.check();
    }
    CompletableFuture<Reply> reply = pending(id);
    try {
      reply.get();
    } catch (InterruptedException interrupted) {
      Native.cancel(id);
      Thread.currentThread().interrupt();
    } catch (ExecutionException impossible) {
      throw new IllegalStateException(impossible);
    }
    if (reply.join().wasCancelled()) {
      throw new WaitInterruptedException();
    }
    return reply.join().check();
  }

  /** Starts a call whose result holds nothing. */
  static <T> CompletableFuture<T> submit(Request request, Function<Reply, T> read) {
    return submit(request, read, unwanted -> {});
  }

  /**
   * Starts a call. Cancelling the future or timing it out stops the call, and a result that comes
   * all the same goes to {@code discard}.
   */
  @SuppressWarnings("FutureReturnValueIgnored") // Neither stage can fail.
  static <T> CompletableFuture<T> submit(
      Request request, Function<Reply, T> read, Consumer<T> discard) {
    long id = LAST_ID.incrementAndGet();
    Reply quick = start(id, request, false);
    CompletableFuture<Reply> reply =
        quick == null ? pending(id) : CompletableFuture.completedFuture(quick);
    CompletableFuture<T> result = new CompletableFuture<>();
    result.whenComplete(
        (value, failure) -> {
          if (!reply.isDone()) {
            Native.cancel(id);
          }
        });
    reply.thenAcceptAsync(ended -> deliver(ended, read, result, discard), Threads.CALLBACKS);
    return result;
  }

  private static <T> void deliver(
      Reply reply, Function<Reply, T> read, CompletableFuture<T> result, Consumer<T> discard) {
    if (reply.wasCancelled()) {
      return;
    }
    try {
      T value = read.apply(reply.check());
      if (!result.complete(value)) {
        discard.accept(value);
      }
    } catch (RuntimeException | Error failure) {
      result.completeExceptionally(failure);
    }
  }

  private static Reply start(long id, Request request, boolean willWait) {
    if (!isLoaded) {
      load();
    }
    // A virtual thread that waited in native code would keep its carrier from others.
    boolean mayRunHere = willWait && !request.isDeep() && !Threads.isVirtual();
    byte[] reply = Native.start(id, request.encode(), mayRunHere);
    return reply == null ? null : new Reply(reply, 0);
  }

  /** The reply to come. Its entry goes once both sides have been here. */
  private static CompletableFuture<Reply> pending(long id) {
    CompletableFuture<Reply> mine = new CompletableFuture<>();
    CompletableFuture<Reply> theirs = PENDING.putIfAbsent(id, mine);
    return theirs == null ? mine : PENDING.remove(id);
  }

  /** Not a static initialiser, whose failure only the first caller would be told. */
  private static synchronized void load() {
    if (!isLoaded) {
      NativeLibrary.load();
      Threads.daemon("lockstead-replies", Calls::dispatch).start();
      Threads.daemon("lockstead-log", Logs::forward).start();
      isLoaded = true;
    }
  }

  /** It runs none of the application's code, so nothing can hold it up. */
  private static void dispatch() {
    while (true) {
      try {
        byte[] addressed = Native.nextReply();
        pending(ByteBuffer.wrap(addressed).getLong()).complete(new Reply(addressed, Long.BYTES));
      } catch (OutOfMemoryError | RuntimeException failure) {
        // Every other call depends on this thread.
        Logs.LOG.error("a reply was lost, and its call will not return", failure);
      }
    }
  }
}
