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
import org.apache.spark.sql.execution.datasources.v2.BatchScanExec;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.unsafe.types.UTF8String;
import scala.collection.JavaConverters;

/** Describes a query's physical plan and its files as compressed JSON, for parquet/plan.py to judge. */
public final class PlanDescriber {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final int MAX_DEPTH = 100;

    private final QueryExecution query;
    private TableFiles files;

    public PlanDescriber(QueryExecution query) {
        this.query = query;
    }

    /** Lists the plan's nodes from the root down, for as long as each has exactly one child. */
    public byte[] steps() throws Throwable {
        List steps = new ArrayList();
        SparkPlan plan = query.executedPlan();
        while (true) {
            try {
                steps.add(step(plan));
            } catch (Declined reason) {
                return declined(reason);
            }
            List children = Scala.list(plan.children());
            if (children.size() != 1) {
                return compressedJson(steps);
            }
            plan = (SparkPlan) children.get(0);
        }
    }

    /** Lists the splits of each partition of the scan that `steps` found, as `TableFiles.partitions` does. */
    public byte[] partitions() throws Throwable {
        try {
            return compressedJson(files.partitions());
        } catch (Declined reason) {
            return declined(reason);
        }
    }

    /** Returns the scan's Hadoop settings that start with `prefix`. */
    public byte[] hadoopSettings(String prefix) throws Throwable {
        return compressedJson(files.hadoopSettings().getPropsWithPrefix(prefix));
    }

    /** Starts a thread that sends one of the scan's files to a port of the Python process. */
    public void sendFile(String uri, int port, byte[] clientSecret, byte[] serverSecret) {
        new FileSender(files, uri, new PartitionSender(null, 0L, port, clientSecret, serverSecret)).start();
    }

    /** A reply that is a bare string is the reason to decline. */
    private static byte[] declined(Declined reason) throws IOException {
        return compressedJson(reason.getMessage());
    }

    /** Compresses a reply, because py4j sends one over 8 KiB in two writes, and TCP delays the second by 40 ms. */
    private static byte[] compressedJson(Object value) throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        DeflaterOutputStream out = new DeflaterOutputStream(bytes);
        out.write(JSON.writeValueAsBytes(value));
        out.close();
        return bytes.toByteArray();
    }

    private Map step(SparkPlan plan) throws Throwable {
        Map step = new HashMap();
        step.put("class", plan.getClass().getName());
        if (plan instanceof FilterExec) {
            step.put("condition", expression(((FilterExec) plan).condition(), 0));
        } else if (plan instanceof ProjectExec) {
            step.put("columns", expressions(((ProjectExec) plan).projectList(), 0));
            step.put("output", expressions(plan.output(), 0));
        } else if ((files = filesOf(plan)) != null) {
            step.put("output", expressions(plan.output(), 0));
            step.put("hasSubquery", !plan.subqueries().isEmpty());
            files.describe(step);
        }
        return step;
    }

    /** Returns null unless the node is a scan of exactly a known class. A platform's subclass may read other rows. */
    private static TableFiles filesOf(SparkPlan plan) throws Throwable {
        if (plan.getClass() == FileSourceScanExec.class) {
            FileSourceScanExec scan = (FileSourceScanExec) plan;
            boolean isDelta = scan.relation().fileFormat().getClass().getName().equals(DeltaFiles.FORMAT);
            return isDelta ? (TableFiles) new DeltaFiles(scan) : (TableFiles) new FileSourceFiles(scan);
        }
        if (plan.getClass() == BatchScanExec.class) {
            BatchScanExec scan = (BatchScanExec) plan;
            return scan.scan().getClass().getName().equals(IcebergFiles.SCAN) ? new IcebergFiles(scan) : null;
        }
        return null;
    }

    private static List expressions(scala.collection.Seq sequence, int depth) {
        List described = new ArrayList();
        Iterator each = Scala.list(sequence).iterator();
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
    public static Object value(Object value) {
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
}
