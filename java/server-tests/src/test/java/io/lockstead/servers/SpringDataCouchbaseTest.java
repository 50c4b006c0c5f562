package io.lockstead.servers;

import static com.couchbase.client.java.query.QueryScanConsistency.REQUEST_PLUS;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.couchbase.client.java.Collection;
import com.couchbase.client.java.env.ClusterEnvironment;
import io.lockstead.CollectionSpec;
import io.lockstead.ConflictException;
import io.lockstead.Documents;
import io.lockstead.Service;
import io.lockstead.Store;
import io.lockstead.Stored;
import java.io.IOException;
import java.net.URI;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Configuration;
import org.springframework.dao.OptimisticLockingFailureException;
import org.springframework.data.annotation.Id;
import org.springframework.data.annotation.Version;
import org.springframework.data.couchbase.CouchbaseClientFactory;
import org.springframework.data.couchbase.config.AbstractCouchbaseConfiguration;
import org.springframework.data.couchbase.core.mapping.Document;
import org.springframework.data.couchbase.repository.CouchbaseRepository;
import org.springframework.data.couchbase.repository.Query;
import org.springframework.data.couchbase.repository.ScanConsistency;
import org.springframework.data.couchbase.repository.config.EnableCouchbaseRepositories;

/**
 * Lockstead beside a Spring service that keeps its documents in the same bucket, through Spring
 * Data Couchbase and Couchbase's Java SDK as they are published.
 */
class SpringDataCouchbaseTest {
  private static final String BUCKET = "catalog";

  /** A beer as Lockstead's user declares it. */
  record Beer(String name, int strength, List<String> hops) {}

  /** The same beer as the Spring service declares it. */
  @Document
  record SpringBeer(
      @Id String id, @Version long version, String name, int strength, List<String> hops) {
    SpringBeer withStrength(int strength) {
      return new SpringBeer(id, version, name, strength, hops);
    }
  }

  interface Beers extends CouchbaseRepository<SpringBeer, String> {
    @ScanConsistency(query = REQUEST_PLUS)
    List<SpringBeer> findByStrengthGreaterThanOrderByName(int strength);

    @ScanConsistency(query = REQUEST_PLUS)
    @Query("#{#n1ql.selectEntity} WHERE #{#n1ql.filter} AND name = $1")
    List<SpringBeer> named(String name);

    @ScanConsistency(query = REQUEST_PLUS)
    @Override
    long count();
  }

  @Configuration
  @EnableCouchbaseRepositories(considerNestedRepositories = true)
  static class SpringService extends AbstractCouchbaseConfiguration {
    private final URI url;

    SpringService(URI url) {
      this.url = url;
    }

    @Override
    public String getConnectionString() {
      String managementPort = url.getQuery().replace("management_port=", "");
      return "couchbase://%1$s:%2$d=kv,%1$s:%3$s=manager"
          .formatted(url.getHost(), url.getPort(), managementPort);
    }

    @Override
    public String getUserName() {
      return url.getUserInfo().split(":", 2)[0];
    }

    @Override
    public String getPassword() {
      return url.getUserInfo().split(":", 2)[1];
    }

    @Override
    public String getBucketName() {
      return BUCKET;
    }

    /** The SDK's usual timeouts would make a busy machine fail the tests. */
    @Override
    protected void configureEnvironment(ClusterEnvironment.Builder builder) {
      builder.timeoutConfig(timeouts -> timeouts.kvTimeout(Duration.ofMinutes(1)));
    }
  }

  private static final Beer PALE = new Beer("Pale", 5, List.of("Citra"));
  private static final Beer STOUT = new Beer("Stout", 8, List.of("Fuggle", "Golding"));

  private Child server;
  private Store store;
  private Service catalog;
  private Documents ours;
  private AnnotationConfigApplicationContext spring;
  private Beers theirs;

  @BeforeEach
  void start() throws IOException {
    server = Child.server("couchbase-sim");
    String url = server.readLine();
    store = Store.open(url);
    catalog = store.service(BUCKET);
    ours = declare("beers", SpringBeer.class.getName());
    // Neither side's queries may find a document of another type.
    declare("ciders", "com.example.Cider").insert("dry", new Beer("Pale", 9, List.of()));
    catalog.awaitReady();

    spring = new AnnotationConfigApplicationContext();
    spring.registerBean(URI.class, () -> URI.create(url));
    spring.register(SpringService.class);
    spring.refresh();
    theirs = spring.getBean(Beers.class);
  }

  private Documents declare(String name, String type) {
    return catalog.declare(CollectionSpec.named(name).typeIn("_default", "_class", type));
  }

  @AfterEach
  void stop() throws Exception {
    for (AutoCloseable part : new AutoCloseable[] {spring, store, server}) {
      if (part != null) {
        part.close();
      }
    }
  }

  @Test
  void springReadsAndQueriesWhatLocksteadWrites() {
    ours.insert("stout", STOUT);
    // A transaction writes through the query service.
    catalog.transaction().on(ours, "pale").run(tx -> tx.put(ours, "pale", PALE));

    SpringBeer stout = theirs.findById("stout").orElseThrow();
    SpringBeer pale = theirs.findById("pale").orElseThrow();
    assertThat(stout).isEqualTo(new SpringBeer("stout", stout.version(), "Stout", 8, STOUT.hops()));
    assertThat(pale).isEqualTo(new SpringBeer("pale", pale.version(), "Pale", 5, PALE.hops()));
    assertThat(theirs.findByStrengthGreaterThanOrderByName(4)).containsExactly(pale, stout);
    assertThat(theirs.findByStrengthGreaterThanOrderByName(5)).containsExactly(stout);
    assertThat(theirs.named("Pale")).containsExactly(pale);
    assertThat(theirs.count()).isEqualTo(2);

    ours.delete("pale");
    assertThat(theirs.existsById("pale")).isFalse();
    assertThat(theirs.existsById("stout")).isTrue();
  }

  @Test
  void locksteadReadsAndQueriesWhatSpringWrites() {
    theirs.save(new SpringBeer("pale", 0, "Pale", 5, PALE.hops()));
    theirs.save(new SpringBeer("stout", 0, "Stout", 8, STOUT.hops()));

    assertThat(ours.get("pale", Beer.class)).contains(PALE);
    assertThat(ours.where("strength > 4 ORDER BY name").list(Beer.class))
        .containsExactly(PALE, STOUT);

    theirs.deleteById("pale");
    assertThat(ours.get("pale", Beer.class)).isEmpty();
  }

  @Test
  void springSeesLocksteadsWriteAsAVersionConflict() {
    ours.insert("beer", PALE);
    SpringBeer stale = theirs.findById("beer").orElseThrow();
    ours.upsert("beer", STOUT);

    assertThatThrownBy(() -> theirs.save(stale.withStrength(6)))
        .isInstanceOf(OptimisticLockingFailureException.class);
    // A version that a query returned is as good as one from a get.
    theirs.save(theirs.named("Stout").get(0).withStrength(9));
    assertThat(ours.get("beer", Beer.class)).contains(new Beer("Stout", 9, STOUT.hops()));
  }

  @Test
  void locksteadSeesSpringsWriteAsAConflict() {
    SpringBeer saved = theirs.save(new SpringBeer("beer", 0, "Pale", 5, PALE.hops()));
    Stored<Beer> stale = ours.getStored("beer", Beer.class).orElseThrow();
    theirs.save(saved.withStrength(6));

    assertThatThrownBy(() -> ours.save(stale, STOUT)).isInstanceOf(ConflictException.class);
    ours.save(ours.getStored("beer", Beer.class).orElseThrow(), STOUT);
    assertThat(theirs.findById("beer").orElseThrow().name()).isEqualTo("Stout");
  }

  @Test
  void aRevisionReadUnderTheSdksLockWorksAfterTheUnlock() {
    ours.insert("beer", PALE);
    long lock = lock("beer");
    Stored<Beer> read = ours.getStored("beer", Beer.class).orElseThrow();
    assertThat(read.value()).isEqualTo(PALE);
    sdk().unlock("beer", lock);

    ours.save(read, STOUT);
    assertThatThrownBy(() -> ours.save(read, PALE)).isInstanceOf(ConflictException.class);
    assertThat(theirs.findById("beer").orElseThrow().name()).isEqualTo("Stout");
  }

  @Test
  void aWriteWaitsForTheSdksUnlock() throws IOException {
    ours.insert("beer", PALE);
    long lock = lock("beer");
    CompletableFuture<String> write =
        CompletableFuture.supplyAsync(() -> ours.upsert("beer", STOUT));
    // One attempt may take two requests, so a third shows that the write has tried again.
    while (!write.isDone() && Integer.parseInt(server.ask("locked document")) < 3) {
      Thread.onSpinWait();
    }
    assertThat(write).isNotDone();
    assertThat(sdk().get("beer").contentAsObject().getString("name")).isEqualTo("Pale");

    sdk().unlock("beer", lock);
    write.join();
    assertThat(theirs.findById("beer").orElseThrow().name()).isEqualTo("Stout");
  }

  private Collection sdk() {
    return spring.getBean(CouchbaseClientFactory.class).getDefaultCollection();
  }

  /** Takes the longest native lock that the server gives, and returns its CAS. */
  private long lock(String id) {
    return sdk().getAndLock(id, Duration.ofSeconds(30)).cas();
  }
}
