package io.lockstead.servers;

import static org.assertj.core.api.Assertions.assertThat;

import io.fabric8.kubernetes.api.model.coordination.v1.LeaseSpec;
import io.fabric8.kubernetes.client.Config;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderCallbacks;
import io.fabric8.kubernetes.client.extended.leaderelection.LeaderElectionConfigBuilder;
import io.fabric8.kubernetes.client.extended.leaderelection.resourcelock.LeaseLock;
import io.lockstead.Election;
import io.lockstead.KubernetesLease;
import io.lockstead.Leader;
import io.lockstead.Store;
import io.lockstead.Term;
import java.io.File;
import java.time.Duration;
import java.time.ZonedDateTime;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.Test;

/** Fabric8's own elector and Lockstead's share a Lease on a real API server. */
class Fabric8Test {
  private static final Duration LEASE = Duration.ofSeconds(6);

  /** A candidate in a JVM of its own, which is how it gets its KUBECONFIG. */
  static final class Ours {
    private Ours() {}

    public static void main(String[] arguments) throws Exception {
      try (Store store = Store.open("memory:")) {
        KubernetesLease lease = new KubernetesLease("shared", "default");
        Election election = store.service("s").electionOn("e", lease).identity("ours").lease(LEASE);
        CompletableFuture<Term> term = election.campaignAsync();
        for (String line = Child.INPUT.readLine(); line != null; line = Child.INPUT.readLine()) {
          if (line.equals("await")) {
            store.service("s").collection("c").fenced(term.join()).insert("k", Map.of());
          } else if (line.equals("resign")) {
            term.join().close();
          }
          boolean leads = term.isDone() && term.join().isHeld();
          System.out.println(
              leads ? "leads" : "follows " + election.leader().map(Leader::identity).orElse(""));
        }
      }
    }
  }

  private static CompletableFuture<?> stand(
      KubernetesClient client, CompletableFuture<Void> leads) {
    LeaderCallbacks callbacks =
        new LeaderCallbacks(() -> leads.complete(null), () -> {}, leader -> {});
    return client
        .leaderElector()
        .withConfig(
            new LeaderElectionConfigBuilder()
                .withName("shared")
                .withLock(new LeaseLock("default", "shared", "fabric8"))
                .withLeaseDuration(LEASE)
                .withRenewDeadline(LEASE.multipliedBy(2).dividedBy(3))
                .withRetryPeriod(Duration.ofMillis(500))
                .withReleaseOnCancel()
                .withLeaderCallbacks(callbacks)
                .build())
        .build()
        .start();
  }

  /** Waits until one holder has renewed for longer than a lease. */
  private static void outlastALease(KubernetesClient client, String holder) throws Exception {
    ZonedDateTime end = null;
    while (true) {
      LeaseSpec lease = client.leases().inNamespace("default").withName("shared").get().getSpec();
      assertThat(lease.getHolderIdentity()).startsWith(holder);
      if (end == null) {
        end = lease.getRenewTime().plus(LEASE).plusSeconds(1);
      } else if (lease.getRenewTime().isAfter(end)) {
        return;
      }
      Thread.sleep(200);
    }
  }

  @Test
  void eachRespectsTheOthersTermAndTakesOverAfterIt() throws Exception {
    try (Child server = Child.server("kubernetes", "etcd", "kube-apiserver")) {
      String kubeconfig = server.readLine();
      Config config = Config.fromKubeconfig(new File(kubeconfig));
      try (KubernetesClient client = new KubernetesClientBuilder().withConfig(config).build()) {
        takeTurns(client, kubeconfig);
      }
    }
  }

  private static void takeTurns(KubernetesClient client, String kubeconfig) throws Exception {
    CompletableFuture<Void> firstLeads = new CompletableFuture<>();
    CompletableFuture<?> first = stand(client, firstLeads);
    firstLeads.get();
    try (Child ours = Child.jvm(Ours.class, Map.of("KUBECONFIG", kubeconfig))) {
      assertThat(ours.ask("state")).isEqualTo("follows fabric8");
      outlastALease(client, "fabric8");
      assertThat(ours.ask("state")).isEqualTo("follows fabric8");
      first.cancel(true);
      assertThat(ours.ask("await")).isEqualTo("leads");

      CompletableFuture<Void> secondLeads = new CompletableFuture<>();
      CompletableFuture<?> second = stand(client, secondLeads);
      outlastALease(client, "ours");
      assertThat(secondLeads).isNotDone();
      assertThat(ours.ask("resign")).startsWith("follows");
      secondLeads.get();
      assertThat(ours.ask("state")).isEqualTo("follows fabric8");
      second.cancel(true);
    }
  }
}
