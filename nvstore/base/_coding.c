/* Arithmetic in GF(2^8) through ISA-L, over data that may be scattered in memory. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <isa-l/erasure_code.h>

#define MAX_SOURCES 16
#define MAX_SHARDS 20
#define TABLE_BYTES 32
#define UNLOCK_BYTES (16 * 1024)
#define STEP_BYTES (1 << 30)

static PyObject *coefficients(PyObject *module, PyObject *args)
{
    const unsigned char *known, *wanted;
    Py_ssize_t k, count;
    if (!PyArg_ParseTuple(args, "y#y#", &known, &k, &wanted, &count))
        return NULL;
    int valid = k > 0 && k <= MAX_SOURCES && count <= MAX_SHARDS;
    for (Py_ssize_t i = 0; valid && i < k + count; i++)
        valid = (i < k ? known[i] : wanted[i - k]) < MAX_SHARDS;
    unsigned char code[MAX_SHARDS * MAX_SOURCES], rows[MAX_SHARDS * MAX_SOURCES] = {0};
    unsigned char square[MAX_SOURCES * MAX_SOURCES], inverse[MAX_SOURCES * MAX_SOURCES];
    if (valid) {
        gf_gen_cauchy1_matrix(code, MAX_SHARDS, (int)k);
        for (Py_ssize_t i = 0; i < k; i++)
            memcpy(square + i * k, code + known[i] * k, (size_t)k);
        valid = !gf_invert_matrix(square, inverse, (int)k);
    }
    if (!valid) {
        PyErr_SetString(PyExc_ValueError, "the shard numbers repeat or are out of range");
        return NULL;
    }
    for (Py_ssize_t row = 0; row < count; row++)
        for (Py_ssize_t column = 0; column < k; column++)
            for (Py_ssize_t i = 0; i < k; i++)
                rows[row * k + column] ^= gf_mul(code[wanted[row] * k + i], inverse[i * k + column]);
    return PyBytes_FromStringAndSize((char *)rows, count * k);
}

/* The sources follow one another in `views`, and the targets in `out`, each `size` bytes long. */
static void multiply(unsigned char *matrix, int k, int rows, const Py_buffer *views,
                     unsigned char *out, Py_ssize_t size)
{
    unsigned char tables[MAX_SHARDS * MAX_SOURCES * TABLE_BYTES];
    unsigned char *sources[MAX_SOURCES], *targets[MAX_SHARDS];
    const Py_buffer *view[MAX_SOURCES];
    Py_ssize_t offset[MAX_SOURCES];
    ec_init_tables(k, rows, matrix, tables);
    for (int i = 0; i < k; i++) {
        view[i] = views;
        offset[i] = i * size;
    }
    for (Py_ssize_t done = 0, step; done < size; done += step) {
        step = Py_MIN(size - done, STEP_BYTES);
        for (int i = 0; i < k; i++) {
            while (offset[i] >= view[i]->len)
                offset[i] -= view[i]++->len;
            sources[i] = (unsigned char *)view[i]->buf + offset[i];
            step = Py_MIN(step, view[i]->len - offset[i]);
        }
        for (int i = 0; i < rows; i++)
            targets[i] = out + i * size + done;
        ec_encode_data((int)step, k, rows, tables, sources, targets);
        for (int i = 0; i < k; i++)
            offset[i] += step;
    }
}

static PyObject *combine(PyObject *module, PyObject *args)
{
    PyObject *sequence, *result = NULL;
    const char *matrix;
    Py_ssize_t matrix_size, held = 0, total = 0;
    Py_buffer out, *views = NULL;
    int k;
    if (!PyArg_ParseTuple(args, "y#iOw*", &matrix, &matrix_size, &k, &sequence, &out))
        return NULL;
    PyObject *buffers = PySequence_Tuple(sequence);
    if (!buffers)
        goto done;
    Py_ssize_t count = PyTuple_GET_SIZE(buffers);
    if (!(views = PyMem_Calloc((size_t)count + 1, sizeof *views))) {
        PyErr_NoMemory();
        goto done;
    }
    for (; held < count; total += views[held++].len)
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(buffers, held), &views[held], PyBUF_SIMPLE))
            goto done;
    Py_ssize_t rows = k > 0 && k <= MAX_SOURCES ? matrix_size / k : 0;
    if (rows < 1 || rows > MAX_SHARDS || rows * k != matrix_size || total % k ||
        out.len != total / k * rows) {
        PyErr_SetString(PyExc_ValueError, "the matrix, the sources and the targets do not fit");
        goto done;
    }
    PyThreadState *unlocked = total >= UNLOCK_BYTES ? PyEval_SaveThread() : NULL;
    multiply((unsigned char *)matrix, k, (int)rows, views, out.buf, total / k);
    if (unlocked)
        PyEval_RestoreThread(unlocked);
    result = Py_NewRef(Py_None);
done:
    while (held)
        PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    Py_XDECREF(buffers);
    PyBuffer_Release(&out);
    return result;
}

static PyMethodDef methods[] = {
    {"coefficients", coefficients, METH_VARARGS, NULL},
    {"combine", combine, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_coding", NULL, 0, methods};

PyMODINIT_FUNC PyInit__coding(void)
{
    return PyModuleDef_Init(&definition);
}
