package io.lockstead.spring;

import io.lockstead.Store;

/** A bean that changes what no property does, such as the Jackson mapper. */
@FunctionalInterface
public interface StoreCustomizer {
  /** Called after the properties have been applied. */
  void customize(Store.Builder builder);
}
