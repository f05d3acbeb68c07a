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
import scala.reflect.ClassTag$;

/** Runs one query's jobs in the driver's JVM, for the route `bulk`. bulk.py calls it. */
public final class Bulk {
    private static final long FROM_DRIVER = -1L;  // stands in for the attempt id of rows that the driver sends

    private final QueryExecution query;
    private final String layout;
    private final long messageBytes;
    private BatchPlan batchPlan;
    private RDD rdd;
    private Object[] localRows;
    private PartitionSender sender;
    private int limit = -1;
    private int offset = 0;

    public Bulk(QueryExecution query, String layout, long messageBytes) {
        this.query = query;
        this.layout = layout;
        this.messageBytes = messageBytes;
    }

    public boolean isObserved() {
        return isObserved((TreeNode) query.analyzed());
    }

    /** Returns whether the rows will be copied from columnar batches. An adaptive plan may change when it runs. */
    public boolean readsBatches() {
        SparkPlan plan = query.executedPlan();
        if (plan instanceof AdaptiveSparkPlanExec) {
            plan = ((AdaptiveSparkPlanExec) plan).executedPlan();
        }
        return BatchPlan.of(plan) != null;
    }

    /** Returns the encoded rows as an RDD, which Python workers can read. */
    public JavaRDD messages() {
        RDD elements = batchesOrRows(rootOf(query.executedPlan()));
        return elements.toJavaRDD().mapPartitions(encoder());
    }

    /** Throws unless this JVM can reach the partition server in the Python process. */
    public void connect(int port, byte[] clientSecret, byte[] serverSecret) throws IOException {
        new PartitionSender(encoder(), 0L, port, clientSecret, serverSecret).connect().close();
    }

    /**
     * Runs all stages but the last, and returns "partitions offset limit bytes", where bytes is Spark's estimate of the
     * result's size. A limit at the root of the plan is left to the reader, because as an RDD it would compute every
     * partition, and shuffle the rows out of their order.
     */
    public String start(int port, byte[] clientSecret, byte[] serverSecret) {
        SparkPlan root = rootOf(query.executedPlan());
        if (root instanceof LocalTableScanExec) {
            localRows = root.executeCollect();
        } else if (root instanceof CollectLimitExec) {
            limit = ((CollectLimitExec) root).limit();
            offset = ((CollectLimitExec) root).offset();
            rdd = ((SparkPlan) Scala.list(root.children()).get(0)).execute();
        } else {
            rdd = batchesOrRows(root);
        }
        long maxRows = limit < 0 ? Long.MAX_VALUE : (long) limit;
        sender = new PartitionSender(encoder(), maxRows, port, clientSecret, serverSecret);
        String bytes = query.optimizedPlan().stats().sizeInBytes().toString();
        int partitions = rdd == null ? 1 : rdd.getNumPartitions();
        return partitions + " " + offset + " " + limit + " " + bytes;
    }

    /** Runs a job on these partitions, and returns the id of each one's accepted attempt, separated by spaces. */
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
            rdd, sender, Scala.seq(partitions), ClassTag$.MODULE$.Object());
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

    /** Returns an RDD of the plan's columnar batches if it has a `BatchPlan`, and otherwise of its rows. */
    private RDD batchesOrRows(SparkPlan root) {
        batchPlan = BatchPlan.of(root);
        return batchPlan == null ? query.toRdd() : batchPlan.source.executeColumnar();
    }

    private Encoder encoder() {
        return new Encoder(layout, messageBytes, batchPlan);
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
        List children = Scala.list(plan.children());
        for (int i = 0; i < children.size(); i++) {
            if (isObserved((TreeNode) children.get(i))) {
                return true;
            }
        }
        return plan instanceof CollectMetrics;
    }
}
