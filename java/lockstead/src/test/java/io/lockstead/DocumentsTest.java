package io.lockstead;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.fasterxml.jackson.annotation.JsonFormat;
import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.annotation.JsonSubTypes;
import com.fasterxml.jackson.annotation.JsonTypeInfo;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.sql.Timestamp;
import java.time.Instant;
import java.time.LocalDateTime;
import java.time.ZoneId;
import java.time.ZonedDateTime;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.bson.types.ObjectId;
import org.junit.jupiter.api.Test;

class DocumentsTest extends WithStore {
  record Dataset(String team, int size) {}

  record Keyed(@JsonProperty("_id") String key, int size) {}

  record Typed(Instant createdAt, BigDecimal price, BigInteger huge, ObjectId id, long big) {}

  private Documents datasets() {
    return service.collection("datasets");
  }

  @Test
  void writesHaveTheirConditions() {
    String first = datasets().insert("a", new Dataset("maps", 1));
    assertThatThrownBy(() -> datasets().insert("a", Map.of()))
        .isInstanceOf(ConflictException.class);
    String second = datasets().replace("a", new Dataset("maps", 2), first);
    assertThatThrownBy(() -> datasets().delete("a", first)).isInstanceOf(ConflictException.class);
    assertThat(datasets().get("a", Keyed.class)).contains(new Keyed("a", 2));
    Batch doomed =
        service.batch().upsert(datasets(), 7, Map.of()).insert(datasets(), "a", Map.of());
    assertThatThrownBy(doomed::commit).isInstanceOf(ConflictException.class);
    assertThat(datasets().delete(7)).isFalse();
    datasets().delete("a", second);
    assertThat(datasets().get("a", Dataset.class)).isEmpty();
    assertThatThrownBy(() -> rival.batch().delete(datasets(), "a"))
        .isInstanceOf(InvalidException.class);
    assertThatThrownBy(() -> datasets().upsert("a", "text")).isInstanceOf(InvalidException.class);
  }

  @Test
  void textSurvivesWholeOrIsRefused() {
    String text = "\0 \uD83D\uDD12 日本 \"\\\n' $1";
    String longText = ("x" + text).repeat(5000);
    datasets().insert(text, new Dataset(longText, 0));
    assertThat(datasets().where("team = $1", longText).list(Keyed.class))
        .containsExactly(new Keyed(text, 0));
    assertThat(datasets().get(text, Dataset.class)).contains(new Dataset(longText, 0));
    try (Guard guard = service.lock(text).acquire()) {
      assertThat(guard.isHeld() && rival.lock(text).tryAcquire().isEmpty()).isTrue();
      assertThat(rival.lock("\0").tryAcquire()).isPresent();
    }
    assertThatThrownBy(() -> datasets().insert("k", new Dataset("\uD83D", 0)))
        .hasMessageContaining("surrogate");
    assertThatThrownBy(service.lock("a\uDD12")::acquire).hasMessageContaining("surrogate");
  }

  @Test
  void javasTypesBecomeBsonTypesAndComeBack() {
    Instant created = Instant.parse("1969-07-20T20:17:40.123Z");
    BigDecimal price = new BigDecimal("0.1000000000000000000000010");
    Typed typed = new Typed(created, price, BigInteger.TEN.pow(25), new ObjectId(), Long.MAX_VALUE);
    datasets().insert(typed.id(), typed);
    assertThat(datasets().get(typed.id(), Typed.class)).contains(typed);
    assertThat(datasets().where("createdAt < $1", Instant.EPOCH).first(Typed.class))
        .contains(typed);

    try (Store snake =
        Store.builder()
            .mapper(mapper -> mapper.setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE))
            .open("memory:")) {
      Documents own = snake.service("s").collection("c");
      own.insert("k", typed);
      assertThat(own.where("created_at IS VALUED").count()).isEqualTo(1);
    }
  }

  record Usual(
      Timestamp stamp,
      ZonedDateTime zoned,
      @JsonFormat(pattern = "yyyy-MM-dd", timezone = "UTC") Instant day,
      @JsonFormat(shape = JsonFormat.Shape.STRING) BigDecimal text,
      @JsonTypeInfo(use = JsonTypeInfo.Id.CLASS) Object tagged,
      double unbounded) {}

  static final class Foreign {
    public LocalDateTime createdAt;
    public float price;
    public byte[] bytes;

    @Override
    public String toString() {
      return createdAt + " " + price + " " + bytes.length;
    }
  }

  @JsonTypeInfo(use = JsonTypeInfo.Id.NAME)
  @JsonSubTypes(@JsonSubTypes.Type(Circle.class))
  interface Shape {}

  record Circle(@JsonProperty("_id") String key) implements Shape {}

  @Test
  void theUsualWaysOfJacksonWork() {
    ZonedDateTime zoned = ZonedDateTime.of(2020, 1, 2, 3, 4, 5, 6, ZoneId.of("Europe/Paris"));
    Timestamp stamp = Timestamp.from(Instant.ofEpochMilli(1234));
    Usual usual =
        new Usual(stamp, zoned, null, BigDecimal.TEN, Instant.EPOCH, Double.POSITIVE_INFINITY);
    datasets().insert("usual", usual);
    assertThat(datasets().get("usual", Usual.class)).contains(usual);
    datasets().upsert("usual", new Usual(null, null, Instant.EPOCH, BigDecimal.TEN, null, 0));
    assertThat(datasets().where("day = '1970-01-01' AND text = '10'").count()).isEqualTo(1);

    datasets()
        .insert(
            "f", Map.of("createdAt", Instant.EPOCH, "price", BigDecimal.ONE, "bytes", new byte[3]));
    assertThat(datasets().get("f", Foreign.class).orElseThrow())
        .hasToString("1970-01-01T00:00 1.0 3");
    datasets().insert("c", new Circle("c"));
    assertThat(datasets().get("c", Shape.class)).contains(new Circle("c"));
    assertThatThrownBy(
            () -> datasets().insert("k", Map.of("n", new BigDecimal("0." + "3".repeat(35)))))
        .hasMessageContaining("34 digits");
  }

  @Test
  void aSaveKeepsWhatTheClassDoesNotKnow() {
    datasets()
        .insert("a", Map.of("team", "maps", "size", Map.of("$numberLong", "1"), "theirs", true));
    Stored<Dataset> read = datasets().getStored("a", Dataset.class).orElseThrow();
    Stored<Dataset> saved = datasets().save(read, new Dataset("tiles", 1));
    assertThatThrownBy(() -> datasets().save(read, read.value()))
        .isInstanceOf(ConflictException.class);
    datasets().save(saved, new Dataset("maps", 1));
    service.transaction().on(datasets(), "a").run(this::grow);
    assertThat(datasets().where("theirs = TRUE").list(Dataset.class))
        .containsExactly(new Dataset("maps", 2));
  }

  private void grow(Transaction transaction) {
    Dataset old = transaction.get(datasets(), "a", Dataset.class).orElseThrow();
    transaction.put(datasets(), "a", new Dataset(old.team(), old.size() + 1));
  }

  @Test
  void queriesListPageCountAndDelete() {
    for (int start = 0; start < 2500; start += 500) {
      Batch batch = service.batch();
      IntStream.range(start, start + 500)
          .forEach(n -> batch.insert(datasets(), n, new Dataset("t" + n % 2, n)));
      batch.commit();
    }
    List<Integer> all = IntStream.range(0, 2500).boxed().toList();
    assertThat(datasets().all().list(Dataset.class)).extracting(Dataset::size).isEqualTo(all);
    Query odd = datasets().where("team = $team ORDER BY size DESC").bind("team", "t1");
    Page<Dataset> first = odd.page(Dataset.class, 1000, null);
    Page<Dataset> second = odd.page(Dataset.class, 1000, first.next().orElseThrow());
    assertThat(first.rows().get(0).size()).isEqualTo(2499);
    assertThat(second.rows()).hasSize(250);
    assertThat(second.next()).isEmpty();
    Optional<JsonNode> row =
        service.query("SELECT size AS n FROM datasets WHERE size > $1", 7).first(JsonNode.class);
    assertThat(row.orElseThrow().toString()).isEqualTo("{\"n\":8}");
    assertThat(datasets().where("size < 10").delete()).isEqualTo(10);
    assertThat(odd.count()).isEqualTo(1245);
    assertThatThrownBy(service.query("SELEC")::count).isInstanceOf(InvalidException.class);
  }

  @Test
  void aLockedDocumentMakesOtherWritersWait() throws Exception {
    CollectionSpec spec = CollectionSpec.named("teams").lockable().uniqueIndex("by_team", "team");
    Documents teams = service.declare(spec);
    Documents theirs = rival.declare(spec);
    assertThat(teams.getAndLock("a", Dataset.class)).isEmpty();
    CompletableFuture<Optional<LockedDocument<Dataset>>> next;
    try (LockedDocument<Dataset> locked =
        teams.getOrCreateAndLock("a", Dataset.class, new Dataset("maps", 0))) {
      next = theirs.getAndLockAsync("a", Dataset.class);
      locked.save(new Dataset("maps", locked.value().size() + 1));
      assertThat(next).isNotDone();
      assertThatThrownBy(() -> teams.getAndLock("a", Dataset.class))
          .hasMessageContaining("wait for itself");
      assertThatThrownBy(service.transaction().on(teams, "a")::begin)
          .hasMessageContaining("wait for itself");
    }
    try (LockedDocument<Dataset> locked = next.get().orElseThrow()) {
      assertThat(locked.value().size()).isEqualTo(1);
    }
    // A document that does not fit must not stay locked.
    assertThatThrownBy(() -> teams.getAndLock("a", Integer.class))
        .isInstanceOf(InvalidException.class);
    theirs.upsert("a", new Dataset("maps", 5));
    assertThatThrownBy(() -> teams.insert("b", new Dataset("maps", 0)))
        .isInstanceOf(DuplicateException.class);
  }

  @Test
  void aTransactionWritesAllOrNothing() throws Exception {
    datasets().insert("a", new Dataset("maps", 0));
    Transaction.Builder both = service.transaction().on(datasets(), "a", "b");
    CompletableFuture<Transaction> behind;
    try (Transaction abandoned = both.begin()) {
      grow(abandoned);
      behind = both.beginAsync();
      assertThatThrownBy(() -> abandoned.delete(datasets(), "c"))
          .isInstanceOf(InvalidException.class);
    }
    try (Transaction transaction = behind.get()) {
      grow(transaction);
      transaction.put(datasets(), "b", new Dataset("new", 9));
      transaction.commit();
      assertThatThrownBy(() -> grow(transaction)).isInstanceOf(ClosedException.class);
    }
    assertThat(datasets().all().list(Keyed.class))
        .containsExactly(new Keyed("a", 1), new Keyed("b", 9));

    Guard guard = service.lock("l").acquire();
    rival.lock("l").revoke();
    assertThatThrownBy(
            () -> service.transaction().on(datasets().fenced(guard), "a").run(this::grow))
        .isInstanceOf(LockLostException.class);
  }

  @Test
  void aManifestDeclaresStorage() throws Exception {
    String manifest =
        "\uFEFF[services.s.collections.c]\r\nindexes = [{ name = \"i\", fields = [\"a\"] }]";
    try (Store declared =
        Store.builder()
            .manifest(manifest.getBytes(StandardCharsets.UTF_16LE))
            .environment("branch")
            .open("memory:")) {
      Service own = declared.service("s");
      own.awaitReadyAsync().get();
      assertThat(own.isReady()).isTrue();
      assertThatThrownBy(() -> own.collection("undeclared")).isInstanceOf(LocksteadException.class);
    }
    assertThatThrownBy(
            () -> Store.builder().manifest(folder.resolve("absent.toml")).open("memory:"))
        .isInstanceOf(NotFoundException.class);
  }
}
