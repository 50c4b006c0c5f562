# shellcheck shell=bash
# Finds or installs the benchmarks' Java peers. Source it from the project's root.

install_debian() {
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  echo "Installing $* with apt-get" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@" >&2
}

# build_curator_driver FOLDER: compiles the driver into FOLDER, and exports a CLASSPATH that runs
# both it and ZooKeeper.
build_curator_driver() {
  local classes=$1 jars=/usr/share/java packages=() jar
  command -v javac >/dev/null || packages+=(default-jdk-headless)
  [ -f "$jars/zookeeper.jar" ] || packages+=(zookeeper)
  [ -f "$jars/curator-recipes.jar" ] || packages+=(libcurator-recipes-java)
  command -v curl >/dev/null || packages+=(curl)
  [ ${#packages[@]} = 0 ] || install_debian "${packages[@]}"

  local version=5.15.0 mongodb=
  for jar in bson mongodb-driver-{core,sync}; do
    local file="$PWD/.tools/java/$jar-$version.jar"
    [ -f "$file" ] || curl --fail --silent --show-error --create-dirs --remove-on-error --output "$file" \
      "https://repo.maven.apache.org/maven2/org/mongodb/$jar/$version/${file##*/}"
    mongodb+=":$file"
  done

  export CLASSPATH=$classes$mongodb
  for jar in curator-{recipes,framework,client} zookeeper{,-jute} guava slf4j-{api,nop}; do
    CLASSPATH+=":$jars/$jar.jar"
  done

  # Compiled against unpacked classes: the jars' manifests lead to a jar that Debian leaves out,
  # which the lint would report.
  mkdir -p "$classes/curator"
  for jar in curator-{recipes,framework,client}; do
    (cd "$classes/curator" && jar --extract --file "$jars/$jar.jar")
  done
  javac -Xlint:all -Werror -classpath "$classes/curator$mongodb" -d "$classes" \
    bench/java/{Contest,CuratorDriver}.java
}

# build_java_driver FOLDER MAVEN_OPTION...: builds the Java library, compiles its driver into FOLDER,
# and exports a CLASSPATH that runs that.
build_java_driver() {
  local classes=$1
  shift
  command -v mvn >/dev/null || install_debian default-jdk-headless maven
  mkdir -p "$classes"
  mvn --batch-mode --quiet --file java --projects lockstead "$@" compile dependency:build-classpath \
    -DincludeScope=runtime -Dmdep.outputFile="$(realpath "$classes")/classpath" >&2
  CLASSPATH=$classes:$PWD/java/lockstead/target/classes:$(<"$classes/classpath")
  export CLASSPATH
  javac -Xlint:all -Werror -d "$classes" bench/java/{Contest,LocksteadDriver}.java
}
