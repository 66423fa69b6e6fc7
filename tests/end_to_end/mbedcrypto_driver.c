/* Runs mbedcrypto's self tests, then every digest and cipher that it lists and some curves, and prints the results. */
#include <mbedtls/cipher.h>
#include <mbedtls/ecdh.h>
#include <mbedtls/ecdsa.h>
#include <mbedtls/md.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) ((call) == 0 ? (void)0 : (printf("failed: %s\n", #call), exit(1)))
#define SELF_TEST(name) int mbedtls_##name##_self_test(int); CHECK(mbedtls_##name##_self_test(1))

static unsigned char input[1024], output[1100];

static int predictable(void *unused, unsigned char *bytes, size_t size)
{
    while (size--)
        *bytes++ = rand();
    return 0;
}

static void show(const char *name, size_t size)
{
    printf("%s ", name);
    for (size_t i = 0; i < size; i++)
        printf("%02x", output[i]);
    printf("\n");
}

static void self_tests(void)
{
    SELF_TEST(aes); SELF_TEST(arc4); SELF_TEST(base64); SELF_TEST(camellia); SELF_TEST(ccm); SELF_TEST(chacha20);
    SELF_TEST(chachapoly); SELF_TEST(cmac); SELF_TEST(ctr_drbg); SELF_TEST(des); SELF_TEST(dhm); SELF_TEST(ecp);
    SELF_TEST(entropy); SELF_TEST(gcm); SELF_TEST(hmac_drbg); SELF_TEST(md2); SELF_TEST(md4); SELF_TEST(md5);
    SELF_TEST(mpi); SELF_TEST(pkcs5); SELF_TEST(poly1305); SELF_TEST(ripemd160); SELF_TEST(rsa); SELF_TEST(sha1);
    SELF_TEST(sha256); SELF_TEST(sha512); SELF_TEST(xtea);
}

static void digest(const mbedtls_md_info_t *info)
{
    for (size_t size = 0; size < 900; size = 3 * size + 1) {
        CHECK(mbedtls_md_hmac(info, input, size / 2, input, size, output));
        show(mbedtls_md_get_name(info), mbedtls_md_get_size(info));
    }
}

/* A size or a padding that the mode refuses is a result too. */
static void cipher(const mbedtls_cipher_info_t *info, mbedtls_operation_t direction)
{
    mbedtls_cipher_context_t context;
    mbedtls_cipher_init(&context);
    CHECK(mbedtls_cipher_setup(&context, info));
    CHECK(mbedtls_cipher_setkey(&context, input, info->key_bitlen, direction));
    for (size_t size = 8; size < 900; size += size + 8 * (size > 32) + (size > 200)) {
        size_t written = 0;
        int status = mbedtls_cipher_crypt(&context, input + 64, info->iv_size, input + 99, size, output, &written);
        printf("%d ", status);
        show(info->name, status == 0 ? written : 0);
    }
    mbedtls_cipher_free(&context);
}

static void curve(const mbedtls_ecp_curve_info *info)
{
    mbedtls_ecdsa_context key;
    mbedtls_mpi shared;
    size_t size;
    mbedtls_ecdsa_init(&key);
    mbedtls_mpi_init(&shared);
    CHECK(mbedtls_ecp_gen_key(info->grp_id, &key, predictable, NULL));
    CHECK(mbedtls_ecdh_compute_shared(&key.grp, &shared, &key.Q, &key.d, predictable, NULL));
    CHECK(mbedtls_mpi_write_binary(&shared, output, 66));
    show(info->name, 66);
    if (mbedtls_ecdsa_can_do(info->grp_id)) {
        CHECK(mbedtls_ecdsa_write_signature(&key, MBEDTLS_MD_SHA256, input, 32, output, &size, predictable, NULL));
        show(info->name, size);
        CHECK(mbedtls_ecdsa_read_signature(&key, input, 32, output, size));
        CHECK(mbedtls_ecdsa_read_signature(&key, input + 1, 32, output, size) == 0);
    }
}

int main(void)
{
    self_tests();
    srand(1);
    predictable(NULL, input, sizeof input);
    for (const int *type = mbedtls_md_list(); *type; type++)
        digest(mbedtls_md_info_from_type(*type));
    for (const int *type = mbedtls_cipher_list(); *type; type++) {
        cipher(mbedtls_cipher_info_from_type(*type), MBEDTLS_ENCRYPT);
        cipher(mbedtls_cipher_info_from_type(*type), MBEDTLS_DECRYPT);
    }
    for (const mbedtls_ecp_curve_info *info = mbedtls_ecp_curve_list(); info->name; info++)
        curve(info);
    return 0;
}
