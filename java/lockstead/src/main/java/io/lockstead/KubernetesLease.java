package io.lockstead;

import java.util.Objects;

/**
 * A Lease to hold an election on, which client-go and Fabric8 can compete for too. The cluster
 * comes from {@code KUBECONFIG} or {@code ~/.kube/config}, or else from the pod's service account.
 *
 * @param name the Lease's name
 * @param namespace its namespace, or null for that of the kubeconfig's context or of the pod
 */
public record KubernetesLease(String name, String namespace) {
  /** Checks that there is a name. */
  public KubernetesLease {
    Objects.requireNonNull(name, "name");
  }

  /** A Lease in the default namespace. */
  public KubernetesLease(String name) {
    this(name, null);
  }
}
