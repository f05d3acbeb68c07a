package tensorspan;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.rdd.RDD;
import org.apache.spark.sql.catalyst.plans.logical.CollectMetrics;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.execution.CollectLimitExec;
import org.apache.spark.sql.execution.LocalTableScanExec;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.adaptive.AdaptiveSparkPlanExec;
import org.apache.spark.sql.execution.adaptive.QueryStageExec;
import scala.collection.JavaConverters;
import scala.reflect.ClassTag$;

/** The driver's side of the route `bulk`, for one query. */
public final class Bulk {
    private static final long FROM_DRIVER = -1L;  // in place of the number of an attempt

    private final QueryExecution query;
    private final RowEncoder encoder;
    private RDD rdd;
    private Object[] localRows;
    private PartitionSender sender;
    private int limit = -1;
    private int offset = 0;

    public Bulk(QueryExecution query, String layout, long messageBytes) {
        this.query = query;
        this.encoder = new RowEncoder(layout, messageBytes);
    }

    public boolean isObserved() {
        return isObserved((TreeNode) query.analyzed());
    }

    /** The messages, for Python workers. */
    public JavaRDD messages() {
        return query.toRdd().toJavaRDD().mapPartitions(encoder);
    }

    /** Throws unless this JVM can reach the inbox. */
    public void connect(int port, byte[] clientSecret, byte[] serverSecret) throws IOException {
        new PartitionSender(encoder, 0L, port, clientSecret, serverSecret).connect().close();
    }

    /**
     * Runs what comes before the last stage, and returns "partitions offset limit bytes", the last being Spark's
     * estimate. A limit at the top of the plan is left to the reader: as an RDD it would compute every partition, and
     * shuffle the rows out of their order.
     */
    public String start(int port, byte[] clientSecret, byte[] serverSecret) {
        SparkPlan top = rootOf(query.executedPlan());
        if (top instanceof LocalTableScanExec) {
            localRows = top.executeCollect();
        } else if (top instanceof CollectLimitExec) {
            limit = ((CollectLimitExec) top).limit();
            offset = ((CollectLimitExec) top).offset();
            rdd = ((SparkPlan) JavaConverters.seqAsJavaList(top.children()).get(0)).execute();
        } else {
            rdd = query.toRdd();
        }
        sender = new PartitionSender(encoder, limit < 0 ? Long.MAX_VALUE : (long) limit, port, clientSecret, serverSecret);
        String bytes = query.optimizedPlan().stats().sizeInBytes().toString();
        return (rdd == null ? 1 : rdd.getNumPartitions()) + " " + offset + " " + limit + " " + bytes;
    }

    /** Runs a job on these partitions. Returns, with spaces between, the attempt that Spark chose for each. */
    public String runJob(int first, int stop) throws IOException {
        if (rdd == null) {
            sender.sendRows(Arrays.asList(localRows).iterator(), first, FROM_DRIVER);
            return Long.toString(FROM_DRIVER);
        }
        List partitions = new ArrayList();
        for (int partition = first; partition < stop; partition++) {
            partitions.add(Integer.valueOf(partition));
        }
        Object[] results = (Object[]) rdd.context().runJob(
            rdd, sender, JavaConverters.asScalaBuffer(partitions).toList(), ClassTag$.MODULE$.Object());
        StringBuilder attempts = new StringBuilder();
        for (int i = 0; i < results.length; i++) {
            if (results[i] instanceof byte[][]) {
                sender.forward((byte[][]) results[i], first + i, FROM_DRIVER);
                results[i] = Long.valueOf(FROM_DRIVER);
            }
            attempts.append(results[i]).append(' ');
        }
        return attempts.toString();
    }

    private static SparkPlan rootOf(SparkPlan plan) {
        if (plan instanceof AdaptiveSparkPlanExec) {
            plan = ((AdaptiveSparkPlanExec) plan).finalPhysicalPlan();
        }
        if (plan.getClass().getSimpleName().equals("ResultQueryStageExec")) {
            plan = ((QueryStageExec) plan).plan();
        }
        return plan;
    }

    private static boolean isObserved(TreeNode plan) {
        List children = JavaConverters.seqAsJavaList(plan.children());
        for (int i = 0; i < children.size(); i++) {
            if (isObserved((TreeNode) children.get(i))) {
                return true;
            }
        }
        return plan instanceof CollectMetrics;
    }
}
