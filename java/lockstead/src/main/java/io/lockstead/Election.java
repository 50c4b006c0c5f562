package io.lockstead;

import java.lang.ref.Reference;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;

/** One candidate in an election. Each setting returns a new one, and making one does no I/O. */
public final class Election {
  /** What a leader does. */
  @FunctionalInterface
  public interface Work {
    /** It is interrupted when the term is lost, and must then return before a successor starts. */
    void lead(Term term) throws Exception;
  }

  /** Null if the election has no store. */
  private final Service service;

  private final Map<String, Object> settings = new HashMap<>();
  private Long handle;

  Election(Service service, String name, KubernetesLease lease) {
    this(service, Map.of("name", name));
    settings.put("service", service == null ? null : service.reference);
    settings.put("kubernetes", lease == null ? null : Json.PLAIN.write(lease));
  }

  private Election(Service service, Map<String, Object> settings) {
    this.service = service;
    this.settings.putAll(settings);
  }

  /** A candidate in an election on a Lease, without a store and so without a fence. */
  public static Election on(KubernetesLease lease) {
    return new Election(null, lease.name(), lease);
  }

  /** How observers see this candidate; by default, by its host. */
  public Election identity(String identity) {
    return with("identity", identity);
  }

  /** How long a leader that has died goes unreplaced; 45 s by default, and 15 s on a Lease. */
  public Election lease(Duration lease) {
    return with("lease", lease);
  }

  /**
   * Runs {@code work} on a thread of its own in each term of this candidate, through any outage.
   * After a lost term or an exception it stands again. When the work returns as the leader, it
   * resigns and ends.
   */
  public Background start(Work work) {
    long unusedHandle = handle();
    Duration timeout =
        service == null ? Store.DEFAULT_SHUTDOWN_TIMEOUT : service.store.shutdownTimeout;
    Background candidate = new Candidate(this, Objects.requireNonNull(work)).start(timeout);
    return service == null ? candidate : service.store.track(candidate);
  }

  /** Waits until this candidate leads, through any outage. An interruption withdraws it. */
  public Term campaign() {
    return call("Campaign", request -> won(Calls.runInterruptibly(request.deep())));
  }

  /** The same as a future. Cancelling it withdraws the candidate. */
  public CompletableFuture<Term> campaignAsync() {
    return call("Campaign", request -> Calls.submit(request, this::won, Term::close));
  }

  /** Who leads, according to the record. One that has died is named until it is replaced. */
  public Optional<Leader> leader() {
    return Optional.ofNullable(
        call("GetLeader", request -> Calls.run(request.deep())).next(Leader.class));
  }

  /** Why this candidate's last attempt to stand failed, if it did. */
  public Optional<LocksteadException> failure() {
    try {
      call("ElectionHealth", Calls::run);
      return Optional.empty();
    } catch (LocksteadException failure) {
      return Optional.of(failure);
    }
  }

  @Override
  public String toString() {
    return "Election(" + settings.get("name") + ")";
  }

  /** A method of this candidate, so that a pending campaign keeps its handle from being freed. */
  private Term won(Reply reply) {
    return Term.of(reply, service);
  }

  private <T> T call(String operation, Function<Request, T> send) {
    try {
      return send.apply(new Request(operation).with("election", handle()));
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  private synchronized long handle() {
    if (handle == null) {
      handle = Calls.run(new Request("OpenElection").withAll(settings).deep()).next(Long.class);
      Handles.forgetWith(this, handle);
    }
    return handle;
  }

  private Election with(String setting, Object value) {
    Election changed = new Election(service, settings);
    changed.settings.put(setting, Objects.requireNonNull(value, setting));
    return changed;
  }
}
