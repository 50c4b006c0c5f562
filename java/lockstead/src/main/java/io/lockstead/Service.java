package io.lockstead;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;

/** The owner of some documents, locks and workflows. */
public final class Service {
  final Store store;

  /** How requests name it. */
  final List<Object> reference;

  private final String name;

  Service(Store store, String name) {
    this.store = store;
    this.name = name;
    this.reference = List.of(store.handle, name);
    Calls.run(request("CheckNames"));
  }

  /** The service's name. */
  public String name() {
    return name;
  }

  /** A collection. Its storage is created on the first write; until then it reads as empty. */
  public Documents collection(String name) {
    Calls.run(request("CheckNames").with("collection", Objects.requireNonNull(name)));
    return new Documents(this, name, List.of());
  }

  /** Declares a collection from code, and returns once its storage is ready. */
  public Documents declare(CollectionSpec spec) {
    Calls.runInterruptibly(request("Declare").withAll(spec.arguments()).deep());
    return new Documents(this, spec.name(), List.of());
  }

  /** A SQL++ {@code SELECT}, with the values of {@code $1}, {@code $2} and so on. */
  public Query query(String statement, Object... parameters) {
    return new Query(Statement.of(this, null, statement, List.of(), parameters));
  }

  /**
   * An {@code UPDATE} or a {@code DELETE}, with its parameters. Nothing changes until it is run.
   */
  public Mutation mutate(String statement, Object... parameters) {
    return new Mutation(Statement.of(this, null, statement, List.of(), parameters), progress -> {});
  }

  /** An empty batch of writes. */
  public Batch batch() {
    return new Batch(this);
  }

  /** A transaction, whose documents are yet to be {@linkplain Transaction.Builder#on named}. */
  public Transaction.Builder transaction() {
    return new Transaction.Builder(this);
  }

  /** The lock of this name. It needs no declaration. */
  public Lock lock(String name) {
    return new Lock(this, name);
  }

  /** A candidate in the election of this name, which needs no declaration. */
  public Election election(String name) {
    return new Election(this, name, null);
  }

  /** A candidate in an election on a Lease, whose terms also fence writes to this service. */
  public Election electionOn(String name, KubernetesLease lease) {
    return new Election(this, name, Objects.requireNonNull(lease));
  }

  /** The service's runs and workers. */
  public Workflows workflows() {
    return new Workflows(this);
  }

  /**
   * Whether all that is declared for this service can be used, without waiting. Asking sets the
   * storage manager to work on it.
   *
   * @throws LocksteadException if it cannot be made ready until somebody acts on the cause
   */
  public boolean isReady() {
    return Calls.run(request("GetReadiness")).next(Boolean.class);
  }

  /** Waits until all that is declared can be used, through any outage. */
  public void awaitReady() {
    Calls.runInterruptibly(request("AwaitReady").deep());
  }

  /** The same as a future. */
  public CompletableFuture<Void> awaitReadyAsync() {
    return Calls.submit(request("AwaitReady"), reply -> null);
  }

  /** Makes one read, and throws if the store refuses it or does not answer in time. */
  public void ping(Duration timeout) {
    Calls.run(request("Ping").with("within", timeout));
  }

  /**
   * The statement that fences the next transaction of a session of any MongoDB driver. {@link
   * io.lockstead.mongodb.MongoFence} runs it with the synchronous one.
   */
  public DriverFence driverFence(Fence fence, UUID session) {
    Request request = request("DriverFence").with("fence", fence.reference);
    return DriverFence.of(Calls.run(request.with("session", session.toString())));
  }

  @Override
  public String toString() {
    return "Service(" + name + ")";
  }

  Request request(String operation) {
    return new Request(operation).with("service", reference);
  }
}
