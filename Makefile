# Every target sets up what it needs, in .venv and .tools.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST ?= -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-extended test-oldest matrix lint docs benchmarks benchmark-connectors java s3 connectors hadoop onnx

demo: java
	@$(BIN)/python scripts/demo.py

test: $(VENV)/.test java
	$(BIN)/pytest $(PYTEST) -m "not slow"

test-slow: $(VENV)/spark.jsa s3 hadoop connectors onnx
	$(BIN)/pytest $(PYTEST) -m "slow and not extended"

# Too slow for every change. docs/architecture.md says when to run these.
test-extended: $(VENV)/.peers $(VENV)/spark.jsa s3 hadoop connectors
	$(BIN)/pytest $(PYTEST) -m extended

# The bridge and `prepare` as on the oldest platforms: Python 3.10, Java 8, and the lower bounds of pyproject.toml.
OLDEST_TESTS = tests/bridge/sources/test_connectors.py tests/bridge tests/jobs/etl/test_prepare.py tests/jobs/io/test_values.py
test-oldest: .venv-oldest/.ready .tools/java8 connectors s3
	JAVA_HOME=$(CURDIR)/.tools/java8 .venv-oldest/bin/pytest $(PYTEST) -m "not slow and not jax" $(OLDEST_TESTS)

matrix: .venv-oldest-jax/.ready .venv-newest/.ready
	.venv-oldest-jax/bin/pytest $(PYTEST) -m "not slow"
	.venv-newest/bin/pytest $(PYTEST) -m "not slow"

.venv-oldest/.ready: pyproject.toml | $(BIN)/python
	scripts/get-python.sh $(@D) 3.10 && $(BIN)/python scripts/lower_bounds.py > $(@D)/bounds.txt
	$(@D)/bin/pip install -q --no-compile -c $(@D)/bounds.txt -e '.[test-bridge]' && touch $@

# JAX needs NumPy 2, and so do the versions of pyarrow and pandas that work with it.
.venv-oldest-jax/.ready: pyproject.toml | $(BIN)/python
	scripts/get-python.sh $(@D) 3.11 && $(BIN)/python scripts/lower_bounds.py numpy==2.0 pyarrow==18 pandas==2.2.2 > $(@D)/bounds.txt
	$(@D)/bin/pip install -q --no-compile -c $(@D)/bounds.txt -e '.[test]' && scripts/get-java.sh $(@D) && touch $@

.tools/java8:
	@scripts/conda-install.sh $@ openjdk=8 || { echo "Install micromamba, or link $@ to a Java 8."; exit 1; }

.venv-newest/.ready: pyproject.toml
	scripts/get-python.sh $(@D) 3.13
	$(@D)/bin/pip install -q -e '.[test]' && scripts/get-java.sh $(@D) && touch $@

lint: $(VENV)/.test build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/typing $(BIN)/mypy -p tensorspan.bridge -p tensorspan.models -p tensorspan.jobs
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache --no-logo

docs: $(VENV)/.test build/typing
	$(BIN)/mkdocs build --strict --quiet

# Those tools can't follow the editable install's import hook, so they get the installed layout as links.
build/typing:
	@mkdir -p $@/tensorspan && for name in bridge models jobs; do ln -s ../../../$$name $@/tensorspan/$$name; done

java: $(VENV)/.run
	@scripts/get-java.sh $(VENV)

# Delta and Iceberg for Spark 3.5 on Java 8, with S3A, and for Spark 4.0.
connectors: .tools/spark-4.0
	@scripts/get-jars.sh .tools/jars-3.5 \
		org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.6.1 io.delta:delta-spark_2.12:3.2.0 io.delta:delta-storage:3.2.0 \
		org.apache.hadoop:hadoop-aws:3.3.4 com.amazonaws:aws-java-sdk-bundle:1.12.262
	@scripts/get-jars.sh .tools/jars-4.0 \
		org.apache.iceberg:iceberg-spark-runtime-4.0_2.13:1.10.1 io.delta:delta-spark_2.13:4.0.1 io.delta:delta-storage:4.0.1

.tools/spark-4.0: | $(BIN)/python
	$(BIN)/pip install -q --no-compile --no-deps --target $@ pyspark==4.0.1

# ONNX Runtime for Java.
onnx:
	@scripts/get-jars.sh .tools/onnx com.microsoft.onnxruntime:onnxruntime:1.22.0

# HDFS and YARN, in the version of the Hadoop client that pyspark ships.
hadoop: $(VENV)/.run
	@version=$$(basename $(VENV)/lib/*/site-packages/pyspark/jars/hadoop-client-api-*.jar .jar | cut -d - -f 4) && \
	scripts/get-jars.sh .tools/hadoop org.apache.hadoop:hadoop-client-minicluster:$$version \
		org.junit.jupiter:junit-jupiter-api:5.8.2 org.opentest4j:opentest4j:1.2.0 org.mockito:mockito-core:4.11.0 \
		$(foreach name,bcprov bcpkix bcutil,org.bouncycastle:$(name)-jdk18on:1.82)

s3:
	@command -v weed >/dev/null || test -x .tools/s3/bin/weed || scripts/conda-install.sh .tools/s3 seaweedfs \
		|| echo "No SeaweedFS, so the S3 tests will skip. Put weed on PATH, or install micromamba."

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "training needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[spark,train]' && touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/pip install -q -e '.[test,lint,docs]' && touch $@

$(VENV)/spark.jsa: $(VENV)/.test | java
	rm -f $@ && $(BIN)/python scripts/archive_spark_classes.py $@

# The peers of the extended tests and the benchmarks. The library itself never imports them.
$(VENV)/.peers: $(VENV)/.test
	$(BIN)/pip install -q --no-compile grain torchdata torch==2.13.0 catboost lightgbm shap implicit lightfm-next && touch $@

# FRAPPE and TABLES name folders with public data; docs/benchmarks.md says where it comes from.
benchmarks: $(VENV)/.peers java s3 hadoop benchmark-connectors
	for name in convert memory map_batches read feed features etl vectors step job workers large_state checkpoint; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/processors.py cost
	$(BIN)/python benchmarks/recommend.py speed
	$(if $(FRAPPE),$(BIN)/python benchmarks/accuracy.py "$(FRAPPE)",@echo "For the accuracy table, add FRAPPE=FOLDER.")
	$(if $(TABLES),$(BIN)/python benchmarks/tables.py "$(TABLES)" && $(BIN)/python benchmarks/unseen.py "$(TABLES)/u.data",@echo "For the default jobs' tables, add TABLES=FOLDER.")
	$(if $(TABLES),$(BIN)/python benchmarks/serve.py "$(TABLES)")
	$(if $(TABLES),$(BIN)/python benchmarks/shop.py "$(TABLES)")
	$(if $(TABLES),$(BIN)/python benchmarks/forecast.py "$(TABLES)/ETTh1.csv")
	$(if $(TABLES),$(BIN)/python benchmarks/recommend.py "$(TABLES)")

benchmark-connectors: $(VENV)/.test java s3 connectors
	@scripts/get-jars.sh .tools/jars-4.0 org.apache.hadoop:hadoop-aws:3.4.1 software.amazon.awssdk:bundle:2.24.6
	export PYTHONPATH=$(CURDIR)/.tools/spark-4.0 && $(BIN)/python benchmarks/convert.py parquet delta iceberg orc s3 cluster \
		&& $(BIN)/python benchmarks/map_batches.py --delta && $(BIN)/python benchmarks/memory.py --delta
