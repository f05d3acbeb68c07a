package tensorspan;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.zip.DeflaterOutputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.GetStructField;
import org.apache.spark.sql.catalyst.expressions.InSet;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.execution.FileSourceScanExec;
import org.apache.spark.sql.execution.FilterExec;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.datasources.FilePartition;
import org.apache.spark.sql.execution.datasources.FileScanRDD;
import org.apache.spark.sql.execution.datasources.HadoopFsRelation;
import org.apache.spark.sql.execution.datasources.PartitionedFile;
import org.apache.spark.sql.execution.datasources.parquet.ParquetOptions;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.unsafe.types.UTF8String;
import scala.collection.JavaConverters;

/** Describes a query's physical plan and its files as compressed JSON, for parquet/plan.py to judge. */
public final class PlanDescriber {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final int MAX_DEPTH = 100;

    private final QueryExecution query;
    private FileSourceScanExec scan;

    public PlanDescriber(QueryExecution query) {
        this.query = query;
    }

    /** Lists the plan's nodes from the root down, for as long as each has exactly one child. */
    public byte[] steps() throws IOException {
        List steps = new ArrayList();
        SparkPlan plan = query.executedPlan();
        while (true) {
            steps.add(step(plan));
            List children = list(plan.children());
            if (children.size() != 1) {
                return compressedJson(steps);
            }
            plan = (SparkPlan) children.get(0);
        }
    }

    /** Lists the splits of each partition of the scan that `steps` found: [URI, start, length, size, values]. */
    public byte[] partitions() throws IOException {
        StructField[] fields = scan.relation().partitionSchema().fields();
        List partitions = new ArrayList();
        Iterator planned = list(((FileScanRDD) scan.inputRDD()).filePartitions()).iterator();
        while (planned.hasNext()) {
            PartitionedFile[] files = ((FilePartition) planned.next()).files();
            List splits = new ArrayList();
            for (int i = 0; i < files.length; i++) {
                PartitionedFile file = files[i];
                InternalRow row = file.partitionValues();
                Object[] values = new Object[fields.length];
                for (int f = 0; f < fields.length; f++) {
                    values[f] = row.isNullAt(f) ? null : value(row.get(f, fields[f].dataType()));
                }
                splits.add(new Object[] {file.urlEncodedPath(), file.start(), file.length(), file.fileSize(), values});
            }
            partitions.add(splits);
        }
        return compressedJson(partitions);
    }

    /** Returns the scan's Hadoop settings that start with `prefix`. */
    public byte[] hadoopSettings(String prefix) throws IOException {
        Configuration hadoop = query.sparkSession().sessionState().newHadoopConfWithOptions(scan.relation().options());
        return compressedJson(hadoop.getPropsWithPrefix(prefix));
    }

    /** Compresses a reply, because py4j sends one over 8 KiB in two writes, and TCP delays the second by 40 ms. */
    private static byte[] compressedJson(Object value) throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        DeflaterOutputStream out = new DeflaterOutputStream(bytes);
        out.write(JSON.writeValueAsBytes(value));
        out.close();
        return bytes.toByteArray();
    }

    private Map step(SparkPlan plan) {
        Map step = new HashMap();
        step.put("class", plan.getClass().getName());
        if (plan instanceof FilterExec) {
            step.put("condition", expression(((FilterExec) plan).condition(), 0));
        } else if (plan instanceof ProjectExec) {
            step.put("columns", expressions(((ProjectExec) plan).projectList(), 0));
            step.put("output", expressions(plan.output(), 0));
        } else if (plan instanceof FileSourceScanExec) {
            scan = (FileSourceScanExec) plan;
            describeScan(step);
        }
        return step;
    }

    private void describeScan(Map step) {
        HadoopFsRelation relation = scan.relation();
        SQLConf settings = query.sparkSession().sessionState().conf();
        ParquetOptions options = new ParquetOptions(relation.options(), settings);
        step.put("format", relation.fileFormat().getClass().getName());
        step.put("index", relation.location().getClass().getName());
        step.put("output", expressions(scan.output(), 0));
        step.put("schema", scan.requiredSchema().json());
        step.put("partitionSchema", relation.partitionSchema().json());
        step.put("hasSubquery", !scan.subqueries().isEmpty());
        step.put("columns", relation.dataSchema().fieldNames());
        step.put("ignoresBadFiles", options.ignoreCorruptFiles() || options.ignoreMissingFiles());
        step.put("datetimeRebase", options.datetimeRebaseModeInRead());
        step.put("int96Rebase", options.int96RebaseModeInRead());
        step.put("int96Conversion", settings.isParquetINT96TimestampConversion());
        step.put("fieldIds", settings.parquetFieldIdReadEnabled());
        step.put("caseSensitive", settings.caseSensitiveAnalysis());
    }

    private static List expressions(scala.collection.Seq sequence, int depth) {
        List described = new ArrayList();
        Iterator each = list(sequence).iterator();
        while (each.hasNext()) {
            described.add(expression((Expression) each.next(), depth));
        }
        return described;
    }

    private static Map expression(Expression expression, int depth) {
        Map described = new HashMap();
        if (depth > MAX_DEPTH) {
            described.put("class", "an expression that is nested too deeply");
            return described;
        }
        described.put("class", expression.getClass().getName());
        described.put("children", expressions(((TreeNode) expression).children(), depth + 1));
        described.put("type", expression.dataType().typeName());
        if (expression instanceof Attribute) {
            described.put("id", ((Attribute) expression).exprId().id());
        } else if (expression instanceof GetStructField) {
            described.put("ordinal", ((GetStructField) expression).ordinal());
        } else if (expression instanceof Literal) {
            described.put("value", value(((Literal) expression).value()));
        } else if (expression instanceof InSet) {
            List values = new ArrayList();
            Iterator each = JavaConverters.setAsJavaSet(((InSet) expression).hset()).iterator();
            while (each.hasNext()) {
                values.add(value(each.next()));
            }
            described.put("values", values);
        }
        return described;
    }

    /** Converts a constant for JSON: bytes to Base64, fractions to exact text, and other types to an empty object. */
    private static Object value(Object value) {
        if (value instanceof UTF8String) {
            return ((UTF8String) value).getBytes();
        }
        if (value instanceof Decimal) {
            return ((Decimal) value).toJavaBigDecimal().toPlainString();
        }
        if (value instanceof Float || value instanceof Double) {
            return Double.toHexString(((Number) value).doubleValue());
        }
        boolean plain = value == null || value instanceof Number || value instanceof Boolean || value instanceof byte[];
        return plain ? value : new HashMap();
    }

    private static List list(scala.collection.Seq sequence) {
        return JavaConverters.seqAsJavaList(sequence);
    }
}
