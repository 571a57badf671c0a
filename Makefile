PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
DEMO_INSTALLED := .venv/demo-installed

# The newest Beam that was found on both Maven Central and PyPI.
FLINK_BEAM ?= 2.77.0
FLINK_VERSION ?= 2.0
FLINK := .runners/flink-$(FLINK_VERSION)-$(FLINK_BEAM)
# The version of flink-dist on the real cluster. It must be a release of FLINK_VERSION.
FLINK_DIST ?= 2.0.2
CLUSTER := $(FLINK)/cluster-$(FLINK_DIST)
# Beam uploads the job server's 170 MB of jars with each job, except from a path that contains
# gradle/wrapper. The cluster has them on its class path instead, which also keeps them loaded.
CLUSTER_JAR := $(CLUSTER)/gradle/wrapper/job-server.jar
CLUSTER_FILES := $(CLUSTER_JAR) $(FLINK)/venv/installed \
	$(addprefix $(CLUSTER)/,boot flink/installed seaweedfs/installed)
CLUSTER_PYTHON := FLINK_JAR=$(CLUSTER_JAR) CLUSTER_PROGRAMS=$(CLUSTER) $(FLINK)/venv/bin/python
KAFKA_VERSION ?= 4.1.1
KAFKA_JAR := .runners/kafka-$(KAFKA_VERSION)/broker.jar
EXPANSION_JAR := .runners/expansion-service-$(FLINK_BEAM)/expansion-service.jar
KAFKA_FILES := $(KAFKA_JAR) $(EXPANSION_JAR) $(FLINK)/job-server.jar $(FLINK)/venv/installed
KAFKA_PYTHON := KAFKA_JAR=$(KAFKA_JAR) EXPANSION_JAR=$(EXPANSION_JAR) \
	FLINK_JAR=$(FLINK)/job-server.jar $(FLINK)/venv/bin/python
PRISM := .runners/prism
FAKE_GCS := .runners/fake-gcs-server
PSTEST := .runners/pstest
AIRFLOW := .runners/airflow
SPARK := .runners/spark
LOWEST := .runners/lowest
# Build the rule's jar from its pom, with the libraries in dependency/ beside it.
BUILD_JAR = mvn -B -q -f $< -Dtarget="$(CURDIR)/$(@D)" dependency:copy-dependencies jar:jar
# The tests share out the cores, so more threads inside one would only spin.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

.PHONY: demo test test-slow test-lowest lint flink kafka pubsub cluster prism airflow spark \
	bench bench-kafka bench-cluster iproute2 clean

demo: $(DEMO_INSTALLED)
	$(BIN)/beam-epca sample demo/visits.txt
	$(BIN)/beam-epca fit demo/visits.txt --variance 0.95 --output demo/out
	@$(BIN)/python examples/first_scores.py demo/out
	$(BIN)/beam-epca report demo/out

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python -m pytest -q -n auto

test-slow: $(INSTALLED) $(FAKE_GCS) $(PSTEST)
	$(ONE_THREAD) $(BIN)/python -m pytest -q -n auto -m slow

test-lowest: $(LOWEST)/installed $(FAKE_GCS) $(PSTEST)
	$(ONE_THREAD) $(LOWEST)/bin/python -m pytest -q -n auto -m 'not (flink or kafka or pubsub or cluster or prism or airflow or spark)' $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

flink: $(FLINK)/job-server.jar $(FLINK)/venv/installed
	FLINK_JAR=$(FLINK)/job-server.jar $(FLINK)/venv/bin/python -m pytest -q -m flink tests/runners

kafka: $(KAFKA_FILES)
	$(KAFKA_PYTHON) -m pytest -q -m kafka tests/runners $(ARGS)

pubsub: $(INSTALLED) $(PSTEST) $(PRISM)
	PRISM=$(PRISM) $(BIN)/python -m pytest -q -m pubsub tests/runners $(ARGS)

cluster: $(CLUSTER_FILES) iproute2
	$(CLUSTER_PYTHON) -m pytest -q -m cluster tests/runners $(ARGS)

prism: $(PRISM)
	PRISM=$(PRISM) $(BIN)/python -m pytest -q -m prism tests/runners $(ARGS)

airflow: $(INSTALLED) $(AIRFLOW)/installed
	AIRFLOW=$(AIRFLOW)/bin/airflow $(BIN)/python -m pytest -q -m airflow tests/runners

spark: $(INSTALLED) $(SPARK)/installed
	SPARK_PYTHON=$(SPARK)/bin/python $(BIN)/python -m pytest -q -m spark tests/runners

# As in: make bench ARGS="tall wide --repeats 1"
bench: $(INSTALLED)
	$(BIN)/python -m pip install -q -e '.[bench]'
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-kafka: $(KAFKA_FILES)
	$(KAFKA_PYTHON) -m benchmarks.kafka $(ARGS)

# As in: make bench-cluster ARGS="wide --scale 10"
bench-cluster: $(CLUSTER_FILES) iproute2
	$(CLUSTER_PYTHON) -m benchmarks.cluster $(ARGS)

clean:
	rm -rf .venv .runners demo bench-data build dist

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --disable-pip-version-check uv

$(DEMO_INSTALLED): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --python .venv -e '.[report]'
	touch $@

$(INSTALLED): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --python .venv -e '.[dev]'
	touch $@

# Each `name>=version` in pyproject.toml becomes the constraint `name==version`.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -oE '[a-z-]+>=[0-9.]+' $< | sed 's/>=/==/' > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install -q --disable-pip-version-check uv
	$(@D)/bin/uv pip install -q --python $(@D) -c $(@D)/constraints.txt -e '.[dev]'
	touch $@

$(FLINK)/job-server.jar: tests/runners/pom.xml
	$(BUILD_JAR) -Dbeam=$(FLINK_BEAM) -Dflink=$(FLINK_VERSION)
	touch $@

$(EXPANSION_JAR): tests/runners/expansion-service.pom.xml
	$(BUILD_JAR) -Dbeam=$(FLINK_BEAM)
	touch $@

$(KAFKA_JAR): tests/runners/broker.pom.xml
	$(BUILD_JAR) -Dkafka=$(KAFKA_VERSION)
	touch $@

# The SDK must be of the job server's version. The cluster's hosts cannot write bytecode here.
$(FLINK)/venv/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --disable-pip-version-check uv
	$(@D)/bin/uv pip install -q --python $(@D) --compile-bytecode -e '.[aws,kafka]' pytest pandas \
		apache-beam==$(FLINK_BEAM)
	touch $@

iproute2:
	@command -v ip > /dev/null || (apt-get update -qq && apt-get install -y -qq iproute2)

$(CLUSTER_JAR): $(FLINK)/job-server.jar
	rm -rf $(@D)
	mkdir -p $(@D)
	cp -r $(FLINK)/dependency $< $(@D)

$(CLUSTER)/flink/installed: | $(FLINK)/venv/installed
	$(FLINK)/venv/bin/python -m pip install -q --disable-pip-version-check --no-deps --upgrade \
		--target $(@D)/package apache-flink-libraries==$(FLINK_DIST)
	mv $(@D)/package/pyflink/lib/flink-dist-*.jar $(@D)/package/pyflink/lib/log4j-*.jar $(@D)
	rm -r $(@D)/package
	touch $@

$(CLUSTER)/seaweedfs/installed:
	rm -rf $(@D)
	micromamba create -q -y -p "$(CURDIR)/$(@D)" --override-channels -c conda-forge seaweedfs
	touch $@

# The entry point of Beam's Python image, which starts a worker with the job's pipeline options.
$(CLUSTER)/boot:
	GOBIN="$(CURDIR)/$(@D)" go install github.com/apache/beam/sdks/v2/python/container@v$(FLINK_BEAM)
	mv $(@D)/container $@

$(AIRFLOW)/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --disable-pip-version-check uv
	$(@D)/bin/uv pip install -q --python $(@D) 'apache-airflow>=3' \
		apache-airflow-providers-apache-beam apache-airflow-providers-google
	touch $@

$(SPARK)/installed: | $(BIN)/uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) numpy 'pyspark>=4'
	touch $@

$(PRISM): $(INSTALLED)
	GOBIN="$(CURDIR)/$(@D)" go install github.com/apache/beam/sdks/v2/go/cmd/prism@v$$($(BIN)/python -c \
		'from importlib.metadata import version; print(version("apache-beam"))')
	touch $@

$(FAKE_GCS):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/fsouza/fake-gcs-server@v1.56.1

$(PSTEST): $(wildcard tests/support/pstest/*)
	go build -C tests/support/pstest -o "$(CURDIR)/$@" .
