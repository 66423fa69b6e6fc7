#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/aes.h>
#include <openssl/blowfish.h>
#include <openssl/evp.h>
#include <openssl/rc4.h>

#include "calls.h"

static void use_evp(const EVP_CIPHER *cipher, const EVP_MD *digest) {
    EVP_CIPHER_CTX *ctx = EVP_CIPHER_CTX_new();
    int length;

    EXPECT(1, EVP_EncryptInit(ctx, cipher, key, nonce));
    EXPECT(1, EVP_EncryptUpdate(ctx, out, &length, text, sizeof text));
    EXPECT(1, EVP_Digest(text, sizeof text, tag, NULL, digest, NULL));
}

int main(void) {
    AES_KEY aes;
    BF_KEY blowfish;
    RC4_KEY rc4;

    new_inputs();
    AES_set_encrypt_key(key, 128, &aes);
    AES_encrypt(text, out, &aes);
    BF_set_key(&blowfish, 16, key);
    BF_ecb_encrypt(text, out, &blowfish, BF_ENCRYPT);
    RC4_set_key(&rc4, 16, key);
    RC4(&rc4, 100, text, out);
    use_evp(EVP_aes_256_cbc(), EVP_sha256());
    use_evp(EVP_aes_256_ctr(), EVP_sha512());
    use_evp(EVP_aes_256_ofb(), EVP_sha3_256());
    use_evp(EVP_chacha20(), EVP_blake2b512());
}
